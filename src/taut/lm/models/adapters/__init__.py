"""Find a PEFT adapter and its base model, read it, and merge it into the weights."""
