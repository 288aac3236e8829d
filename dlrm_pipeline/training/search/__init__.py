"""Runs of several models: the search for a recipe, and the members of an ensemble."""
