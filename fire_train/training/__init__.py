"""From a checked configuration to a bundle and its report."""
