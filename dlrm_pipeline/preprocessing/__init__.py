"""Raw rows to arrays. Nothing here imports torch."""
