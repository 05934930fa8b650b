"""Quantize, prune and factor matrices. This package sees only matrices and statistics, never a model."""
