"""What a student does outside a notebook: start, update, check a notebook, and see the progress."""
