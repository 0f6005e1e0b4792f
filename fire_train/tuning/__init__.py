"""Finding a solver's settings on validation images: a search for a start, then gradient descent from it."""
