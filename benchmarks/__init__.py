"""Measurements of this package beside its peers. docs/speed.md and docs/accuracy.md give the commands."""
