"""Compute energies, forces and virials on a CPU or a GPU, or with the slow NumPy reference."""
