"""Counts and click rates of values and of pairs of values, as inputs of a model."""
