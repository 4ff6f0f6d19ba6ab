PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-models lint bench test-gpu test-vllm
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-demo
	$(BIN)/python docs/examples/generate/launch.py "$(MODEL)" $(ARGS)

test: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-models: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.zoo $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# Installs nothing: it uses the GPU machine's own Python, torch and pytest.
test-gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'no CUDA device'"
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m pytest -m gpu $$(grep -rl 'mark\.gpu' tests --include='test_*.py')
	PYTHONPATH=src:$$PYTHONPATH $(PYTHON) -m benchmarks --device cuda $(ARGS)

test-vllm:
	tests/vllm/run $(ARGS)

# torch goes first and alone, so that nothing else chooses its build.
$(VENV)/.torch: constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	touch $@

$(VENV)/.has-%: $(VENV)/.torch pyproject.toml
	$(INSTALL) --editable ".[$*]"
	touch $@
