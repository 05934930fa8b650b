"""The text that users give to calibrate or to score on: its file formats, its records, and its tokens."""
