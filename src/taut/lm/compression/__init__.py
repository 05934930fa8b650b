"""Compress a language model that the engine runs."""
