"""Read checkpoints that another tool has quantized. Their numbers are repacked, and never rounded."""
