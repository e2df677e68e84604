VENV := .venv
BIN := $(VENV)/bin
PYTHON ?= python3

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
