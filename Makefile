PYTHON ?= python3
VENV ?= .venv
# Set CONSTRAINTS= (empty) for the newest versions that pyproject.toml admits.
CONSTRAINTS ?= constraints.txt
TESTS ?= tests

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo test test-download lint format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(if $(CONSTRAINTS),--constraint $(CONSTRAINTS)) --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	@$(BIN)/python examples/demo.py
	@$(BIN)/isotron verify --config-name gpt_sft trainer.devices=2 model.num_layers=2

test: $(INSTALLED)
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile $(TESTS)

test-download: $(INSTALLED)
	$(BIN)/pytest --quiet -m download $(TESTS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
