"""Two ways to shrink large tables: mixed widths, and quotient and remainder tables."""
