"""`gradschool start`: a student's own copy of the course."""

import os
from pathlib import Path

from autograder.errors import UserError
from autograder.files import write_atomically
from autograder.grading.reading import Unreadable
from autograder.learner.saved import UNUSABLE, is_unusable
from autograder.learner.standing import course_folder
from autograder.paths import CONTENTS_PAGE, NOTEBOOKS, SOLUTIONS, WORK, lesson_names
from autograder.student import colab, editions, update
from autograder.student.editions import Json


def _holds_lessons(folder: Path) -> bool:
    names = lesson_names(NOTEBOOKS, ".ipynb")
    return any((place / f"{name}.ipynb").is_file() for name in names for place in (folder, folder / name))


def folder_to_start(folder: Path | None, *, renew: bool) -> Path:
    if folder is None:
        return existing_folder(None) if renew else WORK
    whole = course_folder(folder.resolve())
    # One lesson's folder stands for the course that it is in.
    return whole if whole != folder.resolve() and (whole / CONTENTS_PAGE).is_file() else folder


def existing_folder(folder: Path | None) -> Path:
    """With none given: the usual one, or else this one, as in a terminal that JupyterLab opened."""
    found = course_folder((folder or (WORK if WORK.is_dir() else Path.cwd())).resolve())
    if not _holds_lessons(found):
        raise UserError(f"There are no lessons in {found}. Name the folder with your work, or run `gradschool start`.")
    return found


def prepare_folder(folder: Path, *, with_solutions: bool = False, for_colab: bool = False, renew: bool = False) -> bool:
    """Adds the files that `folder` lacks. Only `renew` changes a notebook that is there.

    Returns False if one of them could not be renewed.
    """
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a folder for your work, new or existing.")
    if folder.resolve() in (NOTEBOOKS.resolve(), SOLUTIONS.resolve()):
        raise UserError(f"{folder} holds the course's own files, which an update replaces. Name another folder.")
    if for_colab and with_solutions:
        raise UserError("The files for Colab hold no solutions. Use --with-solutions with another folder.")
    lessons = colab.for_colab() if for_colab else editions.for_jupyterlab()
    wanted = lessons | (editions.solved() if with_solutions else {})
    new = [name for name in wanted if not os.path.lexists(folder / name)]
    for name in new:
        # Half of a copy would be taken for the learner's work next time.
        write_atomically(folder / name, editions.as_bytes(wanted[name]))
    print(f"Your notebooks are in {folder.resolve()}. New files: {len(new)}.")
    if for_colab:
        write_atomically(folder / colab.UPLOAD, colab.upload())
        print(f"Open one in Colab or Kaggle, upload {colab.UPLOAD} there, and run its first cell.")

    old = {name: current for name, current in lessons.items() if update.is_out_of_date(folder / name, current)}
    if renew:
        if not old:
            print("Every lesson is up to date.")
        renewed = [_renew(folder, name, current) for name, current in old.items()]
        return all(renewed)
    for name in [name for name in old if is_unusable(folder / name)]:
        print(f"{name.stem}: {UNUSABLE}. To get a new one, rename it and run this command again.")
        del old[name]
    if names := [name.stem for name in old if not update.is_an_instructors(folder / name, old[name])]:
        print(f"Out of date: {', '.join(names)}.")
        print("To move your work into the current edition, run this command with --update. The old files are kept.")
    return True


def _renew(folder: Path, name: Path, current: Json) -> bool:
    if update.is_an_instructors(folder / name, current):
        print(f"{name.stem} was left as it is, because it is your instructor's edition.")
        return True
    try:
        kept = update.update(folder / name, current, folder)
    except Unreadable as error:
        print(f"{name.stem} was left as it is: {error}")
        return False
    print(f"Updated {name.stem}. The old file is {kept.relative_to(folder)}.")
    return True
