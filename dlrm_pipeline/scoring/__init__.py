"""Scoring raw rows with a run or an export."""
