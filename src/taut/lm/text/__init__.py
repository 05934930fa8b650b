"""Turn text and chat messages into tokens, and tokens back into text."""
