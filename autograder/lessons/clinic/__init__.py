"""The checks of 08_clinic.

Each program has one part for each of its faults. Every fault needs a certain kind of input to show. A part's own
cases use inputs on which only its fault shows, so the other faults may be in any state, even half repaired. The
cases that all parts share use inputs on which no fault shows, so a program that has lost what worked passes no part.
"""

from autograder.lessons.clinic import best, distances, distilling, fine_tuning, messy

EXERCISES = [*best.PARTS, *fine_tuning.PARTS, *messy.PARTS, *distilling.PARTS, *distances.PARTS]
