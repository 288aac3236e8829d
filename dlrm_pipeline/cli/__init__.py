"""Flags to one library call."""
