"""Provide LAMMPS's pair_style taut. LAMMPS imports `plugin` at every start, so this package imports nothing."""
