"""Faster ways to take the same training step and to give the same scores."""
