"""Molecular dynamics on one machine."""
