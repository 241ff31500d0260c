"""The gradschool course. A notebook calls `check`, `hint`, `solution`, `scoreboard`, `progress` and `diagnose`."""

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from autograder.notebook import check, diagnose, hint, progress, scoreboard, solution

__all__ = ["check", "diagnose", "hint", "progress", "scoreboard", "solution"]
__version__ = "0.1.0"

if "IPython" in sys.modules:
    from autograder.kernel.events import attach

    attach()


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `gradschool --help` does not wait for torch.
    if name in __all__:
        from autograder import notebook

        return getattr(notebook, name)
    raise AttributeError(f"autograder has no {name!r}. It offers: {', '.join(__all__)}.")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
