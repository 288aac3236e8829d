"""The commands that judge trained models: `evaluate` and `compare`."""
