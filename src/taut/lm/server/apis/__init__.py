"""Translate each client API to the server's one request type, and the events of a reply back."""
