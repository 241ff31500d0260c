"""An instructor's course, and the paperwork around grading."""
