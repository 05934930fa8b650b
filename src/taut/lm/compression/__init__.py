"""From an uncompressed model to a taut folder."""
