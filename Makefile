PYTHON ?= python3
VENV ?= .venv
# Set CONSTRAINTS= (empty) for the newest versions that pyproject.toml admits.
CONSTRAINTS ?= constraints.txt
TESTS ?= tests
# For the benchmark: JSONL with the fields input and output.
DATA ?=

BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: install demo test test-download test-gpu test-install has-data benchmark lint format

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

test-gpu: has-data $(INSTALLED)
	ISOTRON_TEST_GPU=1 NVIDIA_TF32_OVERRIDE=0 $(BIN)/pytest --quiet -rs tests/test_*_parity.py tests/test_layouts.py
	$(MAKE) benchmark

test-install:
	PYTHON=$(PYTHON) .ci/check-install wheel git

has-data:
	$(if $(DATA),,$(error Name the benchmark's data: DATA=instructions.jsonl))

benchmark: has-data $(INSTALLED)
	$(BIN)/pip install --quiet $(if $(CONSTRAINTS),--constraint $(CONSTRAINTS)) --editable '.[bench]'
	$(BIN)/python -m benchmarks '$(DATA)'

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
