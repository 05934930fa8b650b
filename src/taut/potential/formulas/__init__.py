"""Define the formulas of DPA4C that every implementation shares: harmonics, invariants and the ZBL repulsion."""
