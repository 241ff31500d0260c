"""Draws verdicts, hints and scoreboards as HTML and as text, and the figures that lessons use."""
