"""Other tools' model files, in and out."""
