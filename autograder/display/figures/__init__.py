"""Figures for the lessons: one module for each lesson that needs more than a plain plot."""
