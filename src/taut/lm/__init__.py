"""Language models: running, measuring and compressing them."""
