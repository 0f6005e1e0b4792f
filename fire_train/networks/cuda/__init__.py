"""The fast paths of a CUDA device."""
