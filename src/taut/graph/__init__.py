"""The general runtime: a model is a plan of steps, which is lowered to records and run on a device."""
