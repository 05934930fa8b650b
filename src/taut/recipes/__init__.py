"""Recipes: what one is, the built-in ones, and those that users write."""
