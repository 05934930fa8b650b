"""Read the formats in which ASE's own reader would guess an element, misread a flag or drop a frame.

Each reader here rewrites the file's text into a form that ASE reads correctly, and hands that to ASE.
"""
