"""Bring models into the store, and publish them: `taut pull` and `taut push`."""
