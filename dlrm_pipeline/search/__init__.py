"""Choosing a recipe: the first guess, trials of others, and the members of an ensemble."""
