"""Restoring a user's own measurements, whose truth is unknown."""
