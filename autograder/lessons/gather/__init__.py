"""The checks of 04_gather."""

from autograder.lessons.gather.backward import gather_backward
from autograder.lessons.gather.diagonals import diagonal_2d, diagonal_3d
from autograder.lessons.gather.labels import pick_labels
from autograder.lessons.gather.log_probs import sequence_log_probs
from autograder.lessons.gather.q_learning import q_loss
from autograder.lessons.gather.segments import segment_mean
from autograder.lessons.gather.tokens import last_token
from autograder.lessons.gather.top_k import top_k_and_back

EXERCISES = [
    diagonal_2d,
    diagonal_3d,
    pick_labels,
    sequence_log_probs,
    last_token,
    top_k_and_back,
    gather_backward,
    segment_mean,
    q_loss,
]
