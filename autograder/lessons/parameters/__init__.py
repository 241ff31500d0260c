"""The checks of 02_parameters."""

from autograder.lessons.parameters.filters import prune_filters
from autograder.lessons.parameters.finding import find_layers
from autograder.lessons.parameters.freezing import freeze_backbone
from autograder.lessons.parameters.loading import load_checkpoint
from autograder.lessons.parameters.pruning import magnitude_prune
from autograder.lessons.parameters.registering import tied_stack
from autograder.lessons.parameters.replacing import replace_layer
from autograder.lessons.parameters.saving import snapshot
from autograder.lessons.parameters.table import parameter_table
from autograder.lessons.parameters.writing import set_weight

EXERCISES = [
    parameter_table,
    find_layers,
    set_weight,
    snapshot,
    load_checkpoint,
    tied_stack,
    freeze_backbone,
    replace_layer,
    magnitude_prune,
    prune_filters,
]
