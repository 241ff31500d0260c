"""A student's folder, an instructor's course, and the paperwork around grading."""
