"""Stored rows to batches of tensors."""
