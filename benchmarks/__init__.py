"""Measurements of this package beside its peers. docs/reference/speed.md and docs/reference/accuracy.md give the commands."""
