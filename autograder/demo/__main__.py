import sys
from pathlib import Path

from autograder.demo.week import demo

demo(Path(sys.argv[1]))
