"""Measurements of speed and quality. None of them is a test."""
