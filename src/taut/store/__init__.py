"""Find, read, check and write model folders."""
