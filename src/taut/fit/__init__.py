"""Choosing the numbers. This package sees only matrices and statistics, never a model."""
