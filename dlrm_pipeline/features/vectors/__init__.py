"""Vector columns: a fixed count of numbers in each cell."""
