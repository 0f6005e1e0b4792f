"""Weights in files: other people's, the published ones, and this package's bundles."""
