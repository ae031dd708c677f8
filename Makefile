PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PARALLEL ?= --numprocesses auto --maxprocesses 4 --dist loadfile
NEMO_VENV := $(VENV)-nemo
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: install demo test test-nemo lint

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# NeMo pins an older Lightning. Its environment holds what differs, and takes torch and the rest from the first.
$(NEMO_VENV)/.installed: $(VENV)/.installed
	$(PYTHON) -m venv $(NEMO_VENV)
	$(BIN)/python $(SITE_PACKAGES) > "$$($(NEMO_VENV)/bin/python $(SITE_PACKAGES))/shared.pth"
	grep -v '^lightning==' constraints.txt > $(NEMO_VENV)/constraints.txt
	$(NEMO_VENV)/bin/python -m pip install --quiet --constraint $(NEMO_VENV)/constraints.txt --editable '.[nemo]'
	touch $@

demo: install
	$(BIN)/python -m vlm_finetune

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PARALLEL)

test-nemo: $(NEMO_VENV)/.installed
	OMP_NUM_THREADS=1 $(NEMO_VENV)/bin/python -m pytest $(PARALLEL) tests/nemo tests/end_to_end/test_strategies.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
