"""The formats in which ASE's own reader would guess an element, misread a flag or drop a frame.

Each reader here puts the file's text into the one form that ASE reads rightly, and hands it to ASE.
"""
