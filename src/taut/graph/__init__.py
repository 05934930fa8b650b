"""Describe a model as a plan of steps, lower it to records, and run those on a device."""
