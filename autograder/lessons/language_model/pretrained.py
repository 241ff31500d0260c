"""Loads the real model for the demonstrations. No check needs it."""

import importlib.util
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

NAME = "distilbert/distilgpt2"
FOLDER_VARIABLE = "GRADSCHOOL_DISTILGPT2"
FILES = ("config.json", "tokenizer.json", "model.safetensors")
_MEGABYTES = 354
_SECONDS_TO_ANSWER = 10
_SECONDS_TO_REDRAW = 0.3
_INSTALL = 'Run `%pip install "transformers>=4.57,<6"`'
_TITLE = f"The model of this lesson: {NAME}"

Say = Callable[[str], object]


class _Unavailable(Exception):
    """Its text says why, and what to do."""


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0][:200]


def _status_line() -> Say:
    """One line of a notebook, which each call replaces.

    nbval ignores the replacements. So a run that downloads gives it the same output as a run that does not.
    """
    from IPython import get_ipython
    from IPython.display import display

    if get_ipython() is None:
        return print
    handle = display({"text/plain": _TITLE}, raw=True, display_id=True)
    return lambda text: handle.update({"text/plain": text}, raw=True)


@contextmanager
def _quietly() -> Iterator[None]:
    """The libraries' own bars and notes differ from version to version, and go to stderr."""
    with warnings.catch_warnings(action="ignore"), ExitStack() as undo:
        from huggingface_hub import utils as hub
        from transformers.utils import logging as own

        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        if hub.are_progress_bars_disabled():
            undo.callback(hub.disable_progress_bars)
        if own.is_progress_bar_enabled():
            undo.callback(own.enable_progress_bar)
        own.disable_progress_bar()  # Also those of the hub.
        yield


def _cached() -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = [try_to_load_from_cache(NAME, file) for file in FILES]
    return Path(found[0]).parent if all(isinstance(path, str) for path in found) else None


def _hub_answers() -> bool:
    """The client's own retries take minutes, and its timeout does not cover the look-up of a name."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    answered = threading.Event()

    def ask() -> None:
        with suppress(Exception):  # Each version of the client has its own errors.
            get_hf_file_metadata(hf_hub_url(NAME, FILES[0]), timeout=_SECONDS_TO_ANSWER)
            answered.set()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_SECONDS_TO_ANSWER)
    return answered.is_set()


@contextmanager
def _progress_bar(say: Say) -> Iterator[None]:
    """Watches the newest unfinished file in the cache, because older clients report their progress to no one."""
    from huggingface_hub import constants

    blobs, ended = Path(constants.HF_HUB_CACHE, f"models--{NAME.replace('/', '--')}", "blobs"), threading.Event()

    def draw() -> None:
        while not ended.wait(_SECONDS_TO_REDRAW):
            with suppress(OSError, ValueError):  # There is none between two files.
                newest = max((path.stat() for path in blobs.glob("*.incomplete")), key=lambda one: one.st_mtime)
                done = min(newest.st_size // 10**6, _MEGABYTES)
                say(f"Downloading {NAME} [{'#' * (30 * done // _MEGABYTES):.<30}] {done} of {_MEGABYTES} MB")

    thread = threading.Thread(target=draw, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _downloaded(say: Say) -> Path:
    from huggingface_hub import hf_hub_download

    if not _hub_answers():
        raise _Unavailable("distilgpt2 is not on this machine, and huggingface.co does not answer. Go online")
    try:
        with _progress_bar(say):
            return [Path(hf_hub_download(NAME, file)) for file in FILES][0].parent
    except Exception as error:
        needs = f"Make sure of a network and {_MEGABYTES} MB of space"
        raise _Unavailable(f"The download of distilgpt2 stopped with {type(error).__name__}. {needs}") from error


def _read(folder: Path) -> tuple[Any, Any]:
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        raise _Unavailable(f"{folder} has no {', '.join(missing)}. Copy the files of {NAME} there")
    try:
        from transformers import AutoTokenizer, GPT2LMHeadModel

        model, tokenizer = GPT2LMHeadModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    except Exception as error:
        raise _Unavailable(f"transformers cannot load the files in {folder} ({_cause(error)}). Repair that") from error
    model.loss_type = "ForCausalLM"  # The default. Naming it stops a warning at the first call with `labels`.
    tokenizer.pad_token = tokenizer.eos_token
    return model, tokenizer


def _load(folder: str | Path | None, say: Say) -> tuple[Any, Any]:
    if not importlib.util.find_spec("transformers"):
        raise _Unavailable(f"distilgpt2 needs a package. {_INSTALL}")
    os.environ.setdefault("USE_TF", "0")  # Otherwise transformers 4 imports TensorFlow, which lesson 7 installs.
    try:
        with _quietly():
            return _read(Path(folder).expanduser() if folder else _cached() or _downloaded(say))
    except ImportError as error:
        raise _Unavailable(f"transformers is there, but cannot be imported ({_cause(error)}). {_INSTALL}") from error


def load_distilgpt2(folder: str | Path | None = None) -> tuple[Any, Any]:
    """The model, on the CPU and in evaluation mode, and its tokenizer. Or `None, None`, with one line that says why.

    The files come from `folder`, else from the folder that GRADSCHOOL_DISTILGPT2 names, else from the Hugging Face
    cache. Only if they are not in that cache is the network used.
    """
    say = _status_line()
    try:
        loaded = _load(folder or os.environ.get(FOLDER_VARIABLE), say)
    except _Unavailable as reason:
        say(f"{reason}, and run this cell again. Until then the model's cells do nothing, but every exercise works.")
        return None, None
    say(_TITLE)
    return loaded
