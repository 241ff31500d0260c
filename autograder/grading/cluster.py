"""Runs jobs on a Dask cluster. Each Dask worker runs them as a local grader would; no files are shared."""

import threading
import uuid
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from autograder.errors import UserError
from autograder.grading.executor import LocalExecutor
from autograder.grading.fingerprint import installation
from autograder.grading.job import Job, Outcome, Ready, Settings

# On a Dask worker: the local executor of each grading run.
_executors: dict[str, LocalExecutor] = {}
_lock = threading.Lock()
_MAX_THREADS = 256  # Dask decides how many jobs a worker runs at once.


def _check(settings: Settings, wanted: str) -> None:
    if (found := installation(settings.lesson)) != wanted:
        raise UserError(f"A Dask worker has {found}, but this machine has {wanted}. Install the same on both.")


def _executor(run: str, settings: Settings, wanted: str) -> LocalExecutor:
    """Checked on first use, so that a worker which joins late is checked too."""
    with _lock:
        if run not in _executors:
            _check(settings, wanted)
            _executors[run] = LocalExecutor(settings, _MAX_THREADS)
        return _executors[run]


def _probe(run: str, settings: Settings, wanted: str) -> Ready:
    return _executor(run, settings, wanted).probe()[0]


def _run(run: str, settings: Settings, wanted: str, job: Job) -> Outcome:
    return _executor(run, settings, wanted).submit(job).result()


def _close(run: str) -> None:
    with _lock:
        if executor := _executors.pop(run, None):
            executor.close()


class ClusterExecutor:
    def __init__(self, settings: Settings, address: str) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise UserError('--scheduler needs Dask. Run: python -m pip install "distributed>=2024.8"') from None
        try:
            self._client = Client(address, timeout=10, set_as_default=False)
            self._client.wait_for_workers(1, timeout=60)
        except (OSError, ValueError) as error:
            raise UserError(
                f"No Dask scheduler with a worker answers at {address} ({error}). "
                "Check the address, such as tcp://127.0.0.1:8786, and start a worker."
            ) from None
        self._arguments = (uuid.uuid4().hex, settings, installation(settings.lesson))
        self._futures = self._client.get_executor(pure=False)
        self.slots = sum(self._client.nthreads().values())

    def probe(self) -> list[Ready]:
        try:
            self._client.run(_check, *self._arguments[1:])
        except (ImportError, AttributeError) as error:
            raise UserError(f"A Dask worker does not have this version of gradschool ({error}). Install it.") from None
        # As tasks: `run` would block each worker's event loop while the lesson's libraries load.
        options = {"pure": False, "allow_other_workers": True}
        workers = self._client.nthreads()
        return self._client.gather(
            [self._client.submit(_probe, *self._arguments, workers=[w], **options) for w in workers]
        )

    def submit(self, job: Job) -> Future[Outcome]:
        files = {name: one.read_bytes() if isinstance(one, Path) else one for name, one in job.files.items()}
        return self._futures.submit(_run, *self._arguments, replace(job, files=dict(files)))

    def close(self) -> None:
        self._futures.shutdown(wait=False)
        self._client.run(_close, self._arguments[0], on_error="ignore")
        self._client.close()
