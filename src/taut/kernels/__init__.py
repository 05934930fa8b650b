"""Run records on a device: a CPU through the native kernels, or a GPU through Triton."""
