"""Finds the silent faults of a training run: watchers make events, and rules make findings of those."""
