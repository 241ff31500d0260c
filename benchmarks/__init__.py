"""Measurements. `make bench` runs them, and docs/figures.md holds the results."""
