"""The networks, and the conventions by which each is fed."""
