"""Measure and report the accuracy and the speed of a potential."""
