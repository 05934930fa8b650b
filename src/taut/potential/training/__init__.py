"""Train, fine-tune and distil potentials. Unlike running one, this needs torch."""
