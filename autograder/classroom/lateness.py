"""The late policy. A penalty is worked out from the dates each time that it is needed, so it is never stale."""

import logging
import math

from nbgrader.plugins import LateSubmissionPlugin
from nbgrader.preprocessors import AssignLatePenalties

from autograder.errors import UserError
from autograder.grading.course import CONFIG, Course

_DAY = 24 * 60 * 60


class LatePolicy:
    """Either `c.Grading.late_percent_per_day`, or the plugin that the course has configured for nbgrader."""

    def __init__(self, course: Course) -> None:
        self._percent, self._grace = course.policy().late_percent_per_day, 60 * course.policy().grace_minutes
        try:
            step = AssignLatePenalties(config=course.config, log=logging.getLogger(__name__))
            step.init_plugin()
        except Exception as error:
            raise UserError(f"nbgrader's late plugin cannot be loaded: {error}. Correct it in {CONFIG}.") from None
        self._plugin = step.plugin_inst
        has_plugin = type(self._plugin) is not LateSubmissionPlugin or self._plugin.penalty_method != "none"
        if has_plugin and self._percent:
            raise UserError(f"{CONFIG} has both late_percent_per_day and a late plugin of nbgrader's. Remove one.")
        self.is_set = has_plugin or bool(self._percent)

    def penalty(self, student: str, scores: list[float], max_score: float, seconds_late: float) -> float:
        """From 0 to the sum of `scores`. There is one for each notebook, as nbgrader asks its plugin for each."""
        if (seconds_late := seconds_late - self._grace) <= 0:
            return 0.0
        if self._percent:
            return _within(math.ceil(seconds_late / _DAY) * self._percent * max_score / 100, sum(scores))
        try:
            ask = self._plugin.late_submission_penalty
            return sum(_within(float(ask(student, score, seconds_late) or 0), score) for score in scores)
        except Exception as error:
            raise UserError(f"The late plugin in {CONFIG} failed for {student}: {error!r}. Correct it.") from None


def _within(penalty: float, score: float) -> float:
    return max(0.0, min(round(penalty, 4), score))
