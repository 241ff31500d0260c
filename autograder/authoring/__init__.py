"""Turns a lesson's source into its solution notebook and its student notebook."""
