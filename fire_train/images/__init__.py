"""Image files and their pixels: finding, reading and writing them, white levels and perceptual hashes."""
