"""Restormer, the deblurring network."""
