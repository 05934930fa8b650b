"""Serve models over HTTP, with a chat page and the APIs of OpenAI, Anthropic and Ollama."""
