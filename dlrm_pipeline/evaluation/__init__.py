"""Judging a trained model: `evaluate`, `compare`, `check`, `calibrate` and `explain`."""
