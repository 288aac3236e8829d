"""Delimited text: detecting its encoding and layout, and scanning it."""
