"""Recommending from a log of positives alone, with two towers and an exact search."""
