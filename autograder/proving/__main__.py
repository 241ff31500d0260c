"""`python -m autograder.proving [LESSON ...]` is `gradschool prove` for a host with no Jupyter or typer."""

import sys

from autograder.paths import SOLUTIONS, lesson_names
from autograder.proving.report import prove

sys.exit(not prove([SOLUTIONS / lesson for lesson in sys.argv[1:] or lesson_names()]))
