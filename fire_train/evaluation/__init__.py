"""Methods, run on the same measurements and scored under one protocol."""
