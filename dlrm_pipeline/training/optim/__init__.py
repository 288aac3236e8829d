"""Optimizers: for the dense layers, and for the rows of embedding tables."""
