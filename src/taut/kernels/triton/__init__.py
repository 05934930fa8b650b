"""Run records on NVIDIA GPUs, with Triton kernels and a PyTorch executor. See docs/gpu.md."""
