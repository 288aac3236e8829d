"""Rows in memory to the arrays of a model, without the set-up that reading a file takes."""
