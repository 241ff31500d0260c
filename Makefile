PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# The tests start Python hundreds of times, and without bytecode each start compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := help
.PHONY: help lab setup test test-code test-lessons test-full test-gpu lint notebooks bench demo

help: ## List these targets
	@sed -n 's/^\([a-z-]*\):.*## /\1|/p' Makefile | awk -F'|' '{ printf "make %-10s %s\n", $$1, $$2 }'

lab: $(VENV)/.course ## Open the course in JupyterLab; your work is kept in gradschool-work/
	"$(BIN)/gradschool" start

demo: $(VENV)/.course ## See an instructor's week with a simulated class, in gradschool-demo/
	"$(BIN)/python" -m autograder.demo gradschool-demo

setup: $(VENV)/.tools ## Only install, into .venv

# The two halves run side by side, so that no core is idle. Threads within a process would only spin.
test: export OMP_NUM_THREADS = 1
test: setup ## Lint, types, unit tests, drift, nbval, and the proof of the checks
	$(MAKE) --no-print-directory -j2 test-code test-lessons

test-code:
	"$(BIN)/pytest" -q -n 2 --dist loadfile --no-loadscope-reorder

test-lessons: lint
	"$(BIN)/gradschool" build --check
	"$(BIN)/pytest" -q --nbval --nbval-current-env --nbval-sanitize-with tests/nbval.cfg solutions
	"$(BIN)/gradschool" prove

test-full: test ## Also what is too slow for CI: 50 seeds, stock nbgrader on every lesson, install routes
	"$(BIN)/gradschool" prove --seeds 50
	"$(BIN)/pytest" -q -n 2 -m slow

test-gpu: setup ## On a CUDA GPU: the proof, nbval, and one class graded there and on the CPU
	@"$(BIN)/python" -m tests.gpu

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"

notebooks: setup ## Make the notebooks again from their sources
	"$(BIN)/gradschool" build

bench: setup ## Measure the checks, the lessons, the grader and diagnose
	"$(BIN)/python" -m benchmarks.lessons
	"$(BIN)/python" -m benchmarks.grading
	"$(BIN)/python" -m benchmarks.diagnose

SUITABLE = $(shell $(PYTHON) -c 'import sys; print((3, 11) <= sys.version_info[:2] <= (3, 13))' 2>/dev/null)
UNSUITABLE = gradschool needs Python 3.11, 3.12 or 3.13, and "$(PYTHON)" is none of them. Try: make $(MAKECMDGOALS) PYTHON=python3.12

$(VENV)/.course: pyproject.toml constraints.txt
	$(if $(wildcard $(VENV)/bin/pip)$(filter True,$(SUITABLE)),,$(error $(UNSUITABLE)))
	test -x "$(BIN)/pip" || $(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install -c constraints.txt -e ".[tensorflow,transformers]"
	touch "$@"

$(VENV)/.tools: $(VENV)/.course
	"$(BIN)/python" -m pip install -c constraints.txt -e ".[tensorflow,transformers,cluster,dev]"
	touch "$@"
