PYTHON ?= python3.11
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint gpt2 clean

demo: $(VENV)/demo.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/test.installed
	$(BIN)/python -m pytest --numprocesses 2 --quiet

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Downloads distilbert/distilgpt2.
gpt2: $(VENV)/gpt2.installed
	$(BIN)/python examples/lightning_gpt2.py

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
