"""Run, measure and compress language models."""
