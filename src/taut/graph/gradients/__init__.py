"""Run the backward pass of a plan on one text, in NumPy and for activations only.

Budgets use it, so that compressing needs no PyTorch. Its twin is autograd through transformers.
"""
