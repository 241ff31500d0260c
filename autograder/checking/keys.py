"""How a test is named.

Its id is the answer's name, or "name/part" if the answer has several tests. Its key is "lesson/id".
"""


def lesson_in(key: str) -> str:
    return key.partition("/")[0]


def id_in(key: str) -> str:
    return key.partition("/")[2]


def answer_name(exercise_id: str) -> str:
    return exercise_id.partition("/")[0]


def test_cell_id(exercise_id: str) -> str:
    """The grade id that nbgrader knows the test by."""
    name, _, part = exercise_id.partition("/")
    return f"{name}_test_{part}" if part else f"{name}_test"
