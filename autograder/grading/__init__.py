"""Repairs a submission, runs it, scores it and records the result."""
