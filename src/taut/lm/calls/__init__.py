"""Tool calls in the form that a chat template teaches: learning that form, reading it, and enforcing it."""
