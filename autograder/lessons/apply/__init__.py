"""The checks of 06_apply."""

from autograder.lessons.apply.biases import add_bias
from autograder.lessons.apply.filling import fill_parameters
from autograder.lessons.apply.initialising import init_by_type
from autograder.lessons.apply.labels import label_modules
from autograder.lessons.apply.linearising import linearise
from autograder.lessons.apply.visiting import my_apply

EXERCISES = [my_apply, fill_parameters, init_by_type, label_modules, add_bias, linearise]
