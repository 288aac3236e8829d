"""Compiled loops: the numba decorators and their cache, and the instructions that numba lacks."""
