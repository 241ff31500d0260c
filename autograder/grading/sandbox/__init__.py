"""Runs a submission's code in a process of its own, within limits, and cut off from the machine where possible."""
