PYTHON ?= python3
CONDA ?= micromamba
STACKS ?= .venv-stacks
RESULTS ?= runs/gpu
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
RUN_TESTS = -m pytest --numprocesses 2 --dist worksteal --quiet
PYTEST = $(BIN)/python $(RUN_TESTS)
COST = $(BIN)/python -m benchmarks.cost
PEERS = lastgood,hook,arc-training,stabilityguard,apply_if_finite
STACK_INSTALL = bin/python -m pip install --quiet --no-compile
EVERYTHING = --editable ".[lightning,flax,s3]" --requirement requirements/test.txt
WITHOUT_JAX = tests/cli tests/torch tests/lightning tests/report tests/detection tests/store/test_remote.py \
	tests/store/test_lock.py \
	--ignore tests/cli/test_command.py --ignore tests/cli/test_flax_files.py --ignore tests/report/test_status.py
# Python compiles, once, only the few modules that are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test test-slow test-all test-oldest test-newest lint loops gpu bench rescue soak gpt2 clean

demo: $(VENV)/demo.installed
	@$(BIN)/python examples/demo.py

install: $(VENV)/test.installed

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

test-all: install
	$(PYTEST)

# The quick tier on the two ends of the supported versions. CI does not run these.
# The newest are those of the day on which that stack was made. `make clean` removes it.
test-oldest: $(STACKS)/oldest/installed
	$(STACKS)/oldest/bin/python $(RUN_TESTS) -m "not slow"
	PYTHONPATH=$(abspath $(STACKS))/oldest/base \
		$(STACKS)/oldest/bin/python $(RUN_TESTS) -m "not slow" $(WITHOUT_JAX)

test-newest: $(STACKS)/newest/installed
	$(STACKS)/newest/bin/python $(RUN_TESTS) -m "not slow"

# The generated training loops, of which `test` runs the first 60.
loops: install
	LOOPS=$(or $(LOOPS),2000) $(PYTEST) tests/loops

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Uses $(PYTHON)'s own frameworks, which must be built for CUDA. The most telling part comes first.
# Each is stopped after eight minutes, and writes its results as they come.
gpu:
	$(MAKE) --keep-going $(GPU_PARTS)

GPU_PARTS = gpu-promises gpu-cost gpu-more-cost gpu-run gpu-torch gpu-lightning gpu-transformers gpu-flax gpu-ranks
GPU_PYTHON = TEST_DEVICE=cuda PYTHONPATH=$(abspath callbacks) $(PYTHON) -u
GPU_COST = $(GPU_PYTHON) -m benchmarks.cost
GPU_VARIANTS = --seconds 6 --variants lastgood,late,norms,hook,apply_if_finite
GPU_PART = mkdir -p $(RESULTS) && timeout 470 bash -c 'status=0; $(1); exit $$status' 2>&1 | tee $(RESULTS)/$@.txt; \
	exit $${PIPESTATUS[0]}
gpu-%: SHELL = bash

gpu-promises:
	$(call GPU_PART,$(GPU_PYTHON) -m pytest --verbose tests/gpu || status=1)

gpu-cost:
	$(call GPU_PART,for run in "plain --models 124M" "donating --models 87M" "lightning --models optimizer"; \
		do $(GPU_COST) $$run $(GPU_VARIANTS) || status=1; done)

gpu-more-cost:
	$(call GPU_PART,for model in 1B compiled scaler MLP; \
		do $(GPU_COST) plain --models $$model $(GPU_VARIANTS) || status=1; done; \
		$(GPU_PYTHON) -m benchmarks.lora || status=1)

gpu-%:
	$(call GPU_PART,$(GPU_PYTHON) -m pytest --verbose --numprocesses 4 tests/$* || status=1)

# An hour or more on two cores. In 50 turns, a snapshot falls due.
bench: $(VENV)/bench.installed
	for setting in plain lightning flax donating; do \
		$(COST) $$setting --models transformer --seconds 22 --turns 50 --outside --memory && \
		$(COST) $$setting --models MLP,tensors --seconds 3 && \
		$(COST) $$setting --models larger --seconds 22 --outside --memory --variants $(PEERS) || exit 1; \
	done
	$(COST) plain --models AdamW --seconds 22 --turns 50 --outside --variants lastgood,late
	$(COST) scan
	$(BIN)/python benchmarks/saves.py
	$(BIN)/python -m benchmarks.trial

rescue: $(VENV)/bench.installed
	for framework in flax lightning; do \
		$(BIN)/python -m benchmarks.rescue diverging $$framework || exit 1; \
		$(BIN)/python -m benchmarks.rescue healthy $$framework --seeds 3 || exit 1; \
		$(BIN)/python -m benchmarks.rescue unseen $$framework --seeds 3 || exit 1; \
	done

# The sequences of faults, of which `test-slow` runs the first 20, and then real kills.
soak: install
	SEQUENCES=$(or $(SEQUENCES),2000) $(PYTEST) tests/sequences
	$(BIN)/python benchmarks/soak.py torch --kills 500
	$(BIN)/python benchmarks/soak.py orbax --kills 500

# Downloads distilbert/distilgpt2.
gpt2: $(VENV)/gpt2.installed
	$(BIN)/python examples/lightning_gpt2.py
	$(BIN)/python -m benchmarks.rescue.gpt2
	$(BIN)/python examples/transformers_lora.py

clean:
	rm -rf $(VENV) $(STACKS)/oldest $(STACKS)/newest

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "lastgood needs Python 3.11 or later. Name one: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable ".[torch]"
	touch $@

.PRECIOUS: $(VENV)/installed
$(VENV)/%.installed: $(VENV)/installed $(wildcard requirements/*.txt)
	$(INSTALL) --requirement requirements/$*.txt
	touch $@

$(STACKS)/oldest/conda-meta:
	$(CONDA) create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge \
		python=3.11 pip pytorch-cpu=2.6.0 numpy=2.0

$(STACKS)/newest/conda-meta:
	$(CONDA) create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge \
		python=3.14 pip pytorch-cpu

# Flax 0.12.12 cannot be imported with JAX 0.12.2.
$(STACKS)/newest/installed: pyproject.toml $(wildcard requirements/*.txt) | $(STACKS)/newest/conda-meta
	$(@D)/$(STACK_INSTALL) $(EVERYTHING) "jax!=0.12.2"
	touch $@

$(STACKS)/oldest/installed: pyproject.toml $(wildcard requirements/*.txt) | $(STACKS)/oldest/conda-meta
	$(@D)/$(STACK_INSTALL) --constraint requirements/oldest.txt $(EVERYTHING)
	rm -rf $(@D)/base
	$(@D)/$(STACK_INSTALL) --no-deps --target $(@D)/base --requirement requirements/oldest-base.txt
	touch $@
