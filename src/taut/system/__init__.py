"""Wrap everything that differs between Linux, macOS and Windows. A port changes this package, and no other Python.

It imports nothing else of taut, and raises only built-in errors. Portable calls, such as those of pathlib, need no
wrapper here. `banned-api` in pyproject.toml lists what only this package may use.
"""
