"""PEFT adapters: finding one and its base model, reading it, and merging it into the weights."""
