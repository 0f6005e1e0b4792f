"""Searching for a solver's settings on validation images."""
