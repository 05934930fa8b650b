"""Handle tool calls: infer a model's form of them from its chat template, parse that form, and enforce it."""
