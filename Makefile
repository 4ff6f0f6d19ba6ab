PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
DEVICE ?= cpu
SIMULATOR := -m tests.simcuda
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-models lint bench bench-ceiling gpu-kit test-gpu test-vllm test-sglang
.PRECIOUS: $(VENV)/.has-%

# Without a GPU, DEVICE=cuda is the simulated device.
demo: $(VENV)/.has-demo
	$(BIN)/python $(if $(filter cuda,$(DEVICE)),$(SIMULATOR) --unless-gpu) \
		docs/examples/generate/launch.py "$(MODEL)" --device $(DEVICE) $(ARGS)

test: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

test-models: $(VENV)/.has-test
	OMP_NUM_THREADS=1 $(BIN)/python -m tests.zoo $(ARGS)
	$(if $(ARGS),,OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 -m slow tests/models)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# The host's ceiling for loads onto a GPU. It needs none.
bench-ceiling: $(VENV)/.has-demo
	$(BIN)/python $(SIMULATOR) -m benchmarks.ceiling $(ARGS)

gpu-kit:
	$(PYTHON) benchmarks/kit.py gather $(ARGS)

# Needs no network: it uses the machine's own Python and torch, and takes what else is missing from gpu-kit/.
test-gpu:
	$(PYTHON) benchmarks/kit.py install
	PYTHONPATH=$(CURDIR)/src:$(CURDIR)/build/gpu-site$${PYTHONPATH:+:$$PYTHONPATH} \
		$(PYTHON) $(if $(SIMULATE),$(SIMULATOR)) -m benchmarks.gpu $(if $(SIMULATE),--model llama-tiny) $(ARGS)

test-vllm:
	tests/run-engine vllm $(or $(VERSION),0.35.0) $(ARGS)

test-sglang:
	tests/run-engine sglang $(or $(VERSION),1.0.1) $(ARGS)

# torch goes first and alone, so that nothing else chooses its build.
$(VENV)/.torch: constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	touch $@

$(VENV)/.has-%: $(VENV)/.torch pyproject.toml
	$(INSTALL) --editable ".[$*]"
	touch $@
