"""Decide how each matrix of a model is stored, by a recipe or a budget, and run the compression pipeline."""
