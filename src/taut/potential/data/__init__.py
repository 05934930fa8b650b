"""Read, check and build atomic structures and their labels."""
