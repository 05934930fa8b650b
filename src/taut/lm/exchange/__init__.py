"""Export taut models in other tools' formats."""
