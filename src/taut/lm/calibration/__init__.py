"""Make the chunks of tokens that a model is calibrated or scored on."""
