"""Open a language model: its config, its architecture, its weights and its adapters."""
