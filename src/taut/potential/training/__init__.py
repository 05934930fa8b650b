"""Training, fine-tuning and distilling potentials. Unlike running one, this needs torch."""
