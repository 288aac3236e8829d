"""Cells to values: numbers, keys, labels, lists and times."""
