"""Measure a language model: its size, quality, speed and KV cache."""
