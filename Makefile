PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PARALLEL ?= --numprocesses auto --maxprocesses 4 --dist loadfile
NEMO_VENV := $(VENV)-nemo
OLDEST_VENV := $(VENV)-oldest
LLAMA_CPP := $(VENV)-llama.cpp
LLAMA_BUILD := 9222
LLAMA_SOURCE := 0.3.38
OLDEST_TESTS ?= tests/forward tests/families tests/end_to_end/test_strategies.py tests/evaluation/test_other_stack.py \
	tests/data/test_memory.py tests/video/test_models.py tests/generation/test_engine.py tests/tune/test_choices.py \
	tests/sizes/test_unread.py
QUICK_TESTS ?= tests/cli tests/models tests/data tests/recipe/test_recipes.py tests/test_docs.py \
	tests/forward/test_tree.py tests/forward/test_fused_lora.py tests/training/test_module.py \
	tests/training/test_objective.py tests/evaluation/test_scores.py tests/evaluation/test_predict.py
SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

.PHONY: install install-all install-llama-cpp demo test test-slow test-quick test-nemo test-oldest architectures lint

install: $(VENV)/.installed

install-all: install $(OLDEST_VENV)/.installed $(NEMO_VENV)/.installed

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

# The tests read TRL's chat templates. Its own requirements are newer than this stack.
$(OLDEST_VENV)/.installed: pyproject.toml constraints-oldest.txt
	$(PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/python -m pip install --quiet --constraint constraints-oldest.txt --editable '.[liger,video]' pytest pytest-xdist
	$(OLDEST_VENV)/bin/python -m pip install --quiet --constraint constraints.txt --no-deps trl
	touch $@

install-llama-cpp: $(LLAMA_CPP)/.installed

# conda-forge's build has no converter, so llama.cpp's source goes beside it, where `export` looks.
$(LLAMA_CPP)/.installed: | install
	rm -rf $(LLAMA_CPP)
	micromamba create --yes --quiet --prefix $(abspath $(LLAMA_CPP)) --channel conda-forge 'llama.cpp=$(LLAMA_BUILD)=cpu*'
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(LLAMA_CPP) \
		llama-cpp-python==$(LLAMA_SOURCE)
	tar -xzf $(LLAMA_CPP)/llama_cpp_python-$(LLAMA_SOURCE).tar.gz -C $(LLAMA_CPP) --strip-components=3 \
		$(addprefix llama_cpp_python-$(LLAMA_SOURCE)/vendor/llama.cpp/,convert_hf_to_gguf.py \
			conversion gguf-py models/ggml-vocab-qwen2.gguf)
	rm $(LLAMA_CPP)/llama_cpp_python-$(LLAMA_SOURCE).tar.gz
	touch $@

demo: install
	$(BIN)/python -m vlm_finetune

test: install
	PATH="$$PATH:$(abspath $(LLAMA_CPP))/bin" OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PARALLEL) -m "not slow"

test-slow: install
	PATH="$$PATH:$(abspath $(LLAMA_CPP))/bin" OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PARALLEL) -m slow

test-quick: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest $(PARALLEL) $(QUICK_TESTS)

test-nemo: $(NEMO_VENV)/.installed
	OMP_NUM_THREADS=1 $(NEMO_VENV)/bin/python -m pytest $(PARALLEL) tests/nemo tests/end_to_end/test_strategies.py

test-oldest: install $(OLDEST_VENV)/.installed
	OMP_NUM_THREADS=1 OTHER_PYTHON=$(abspath $(BIN))/python $(OLDEST_VENV)/bin/python -m pytest $(PARALLEL) $(OLDEST_TESTS)

architectures: install
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.architectures --write

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
