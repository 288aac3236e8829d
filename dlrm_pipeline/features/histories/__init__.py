"""Histories: a user's earlier items, which the model attends over."""
