"""Open GGUF files. Each is repacked once into a folder in taut's cache, and `families` also serves the export."""
