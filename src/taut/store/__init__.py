"""Model folders on disk: finding, reading, checking and writing them."""
