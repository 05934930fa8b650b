"""Read the tensor types of GGUF files into packed layouts, with every value kept."""
