"""A dataset folder to a run folder."""
