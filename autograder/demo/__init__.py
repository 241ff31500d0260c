"""A simulated class. No student wrote any of its work."""
