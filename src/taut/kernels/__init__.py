"""The door to native code."""
