"""Compare several recipes on one model."""
