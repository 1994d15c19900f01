PYTHON ?= python3.11
VENV ?= .venv
OPTIONS ?= --memory --outside
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
PYTEST = $(BIN)/python -m pytest --numprocesses 2 --dist worksteal --quiet
# Python compiles, once, only the few modules that are imported.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install test test-slow test-all lint loops bench rescue soak gpt2 clean

demo: $(VENV)/demo.installed
	$(BIN)/python examples/demo.py

install: $(VENV)/test.installed

test: install
	$(PYTEST) -m "not slow"

test-slow: install
	$(PYTEST) -m slow

test-all: install
	$(PYTEST)

# The generated training loops, of which `test` runs the first 60.
loops: install
	LOOPS=$(or $(LOOPS),2000) $(PYTEST) tests/loops

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/bench.installed
	for setting in plain lightning flax donating; do \
		$(BIN)/python -m benchmarks.cost $$setting $(OPTIONS) || exit 1; \
	done
	$(BIN)/python -m benchmarks.cost scan
	$(BIN)/python benchmarks/saves.py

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
	rm -rf $(VENV)

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	$(INSTALL) --editable ".[lightning,flax]"
	touch $@

.PRECIOUS: $(VENV)/installed
$(VENV)/%.installed: $(VENV)/installed $(wildcard requirements/*.txt)
	$(INSTALL) --requirement requirements/$*.txt
	touch $@
