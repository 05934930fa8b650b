"""Serve a model over HTTP with the OpenAI API."""
