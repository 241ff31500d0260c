"""The checks of 12_language_model. They use a stand-in for GPT-2, and never import `transformers`."""

from autograder.lessons.language_model.adapters import add_lora
from autograder.lessons.language_model.clinic import teach_answers
from autograder.lessons.language_model.decay import adamw_groups
from autograder.lessons.language_model.lens import logit_lens
from autograder.lessons.language_model.merging import merge_lora
from autograder.lessons.language_model.patching import patch_activation
from autograder.lessons.language_model.preferences import preference_loss
from autograder.lessons.language_model.scoring import score_continuations
from autograder.lessons.language_model.steering import steer
from autograder.lessons.language_model.tuning import fine_tune

EXERCISES = [
    score_continuations,
    preference_loss,
    logit_lens,
    patch_activation,
    steer,
    add_lora,
    merge_lora,
    adamw_groups,
    fine_tune,
    teach_answers,
]
