"""Measurements of this package beside its peers. docs/reference gives the commands."""
