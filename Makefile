PYTHON ?= python3
PYTHON_VERSION ?= $(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
PYTORCH3D := $(VENV)/pytorch3d
export MVDET_PYTORCH3D_PYTHON ?= $(shell ls $(PYTORCH3D)/bin/python 2>/dev/null)

.PHONY: demo test lint bench gpu pytorch3d install-all install-dev install-bench

demo: install-all
	$(BIN)/mvdet demo out=demo overwrite=true

test: install-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: install-bench $(if $(shell command -v micromamba),pytorch3d)
	$(BIN)/python -m benchmarks.speed --json "$(JSON)" --model "$(MODEL)" --photos "$(PHOTOS)"

# Runs in the Python that is there, since a GPU machine has its own torch and may have no network.
gpu:
	$(PYTHON) -m benchmarks.gpu

# PyTorch3D has no wheels, so the tests and benchmarks that compare with it call a second Python.
pytorch3d: $(PYTORCH3D)/installed

$(PYTORCH3D)/installed:
	@command -v micromamba >/dev/null || { echo "PyTorch3D comes from conda-forge: install micromamba first."; exit 1; }
	micromamba create --yes --quiet --prefix $(PYTORCH3D) --override-channels --channel conda-forge "pytorch3d=*=cpu*"
	touch $@

install-all install-dev install-bench: install-%:
	@PYTHON="$(PYTHON)" scripts/setup-venv "$(VENV)" $(PYTHON_VERSION) $*
