#!/usr/bin/env bash
# Gradescope runs this once, as root. It installs the versions that the course is graded with, beside this file.
set -euo pipefail
cd "$(dirname "$0")"
umask 022
version=$(cat python-version)

# Ubuntu 22.04 has Python 3.10, and only a release candidate of 3.11.
usable="import ensurepip, sys; sys.exit(sys.version_info.releaselevel != 'final')"
if "python$version" -c "$usable" 2>/dev/null; then
  "python$version" -m venv env
else
  apt-get update && apt-get install -y python3-pip
  python3 -m pip install --target uv uv
  UV_PYTHON_INSTALL_DIR="$PWD/python" uv/bin/uv venv --seed --python "$version" env
fi

# PyPI's PyTorch brings several GB for a GPU. A machine that has its own index is left to that.
if ! env/bin/python -m pip config list | grep -qE 'index-url|find-links'; then
  env/bin/python -m pip install --no-deps --index-url https://download.pytorch.org/whl/cpu \
    "$(grep '^torch==' requirements.txt)" || true
fi
env/bin/python -m pip install --no-cache-dir -r requirements.txt
env/bin/python -m compileall -q package
chmod -R a+rX package
chmod -R go= private
