"""`make test-gpu`. It says plainly what it cannot run."""

import os
import subprocess
import sys
from importlib.util import find_spec

from autograder.checking.devices import choose_device
from autograder.paths import lesson_names

LESSONS = [lesson for lesson in lesson_names() if find_spec("tensorflow") or lesson != "07_gradient_tape"]


def main():
    import torch

    device, no_gpu = choose_device()
    if device.type != "cuda":
        sys.exit(
            f"Nothing was tested: there is no GPU here that PyTorch {torch.__version__} can use with CUDA. {no_gpu}"
        )
    print(f"Testing on {torch.cuda.get_device_name(device)} with PyTorch {torch.__version__}.", flush=True)
    pytest = [sys.executable, "-m", "pytest", "-q", "-n", str(min(os.cpu_count() or 1, 8))]
    nbval = ["--dist", "loadscope", "--nbval", "--nbval-current-env", "--nbval-sanitize-with", "tests/nbval.cfg"]
    commands = [
        [*pytest, *nbval, *(f"solutions/{lesson}" for lesson in LESSONS)],
        [*pytest, "-m", "not slow", "tests/test_gpu.py", "tests/test_devices.py", "-k", "not alone"],
        [*pytest, "-n", "0", "-s", "-m", "gpu", "tests/test_gpu.py", "-k", "alone"],
    ]
    failed = [command for command in commands if subprocess.run(command).returncode]
    if lesson_names() != LESSONS:
        print("07_gradient_tape was NOT tested, because TensorFlow is not installed.")
    sys.exit("Some tests failed on the GPU." if failed else 0)


if __name__ == "__main__":
    main()
