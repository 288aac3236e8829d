"""Metrics with their intervals, charts and the report."""
