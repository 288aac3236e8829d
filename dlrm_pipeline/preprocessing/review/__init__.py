"""The review of a finished dataset: what in it would mislead a model or its metrics."""
