"""NVIDIA GPUs: Triton kernels, and the PyTorch executor that runs records on them. See docs/gpu.md."""
