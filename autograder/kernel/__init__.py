"""Follows what happens in a learner's kernel. Importing it must stay quick: it loads no torch."""
