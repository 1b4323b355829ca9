PYTHON ?= python3
VENV ?= .venv
# Set CONSTRAINTS= (empty) for the newest versions that pyproject.toml admits.
CONSTRAINTS ?= constraints.txt
TESTS ?= tests
# Test processes. With 0, the tests run in pytest's own.
WORKERS ?= 2
# For the benchmark: JSONL with the fields input and output.
DATA ?=
# For wheels: the offline machine's Python and processor, and further packages that it lacks.
FOR_PYTHON ?= 3.12
FOR_MACHINE ?= x86_64
ALSO ?=

BIN := $(VENV)/bin
INSTALL ?= $(BIN)/pip install
INSTALLED := $(VENV)/.installed
PYTEST := $(BIN)/pytest --quiet --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder
DOWNLOAD := $(PYTHON) -m pip download --quiet --dest .whl --only-binary :all: --python-version $(FOR_PYTHON) \
	$(foreach glibc,2014 _2_24 _2_27 _2_28,--platform manylinux$(glibc)_$(FOR_MACHINE))

# Otherwise each process that the tests start would compile Isotron again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-all test-download gpu-check test-gpu wheels test-install has-data benchmark lint format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	VIRTUAL_ENV=$(VENV) $(INSTALL) --quiet $(if $(CONSTRAINTS),--constraint $(CONSTRAINTS)) --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	@$(BIN)/python examples/demo.py
	@$(BIN)/isotron verify --config-name gpt_sft trainer.devices=2 model.num_layers=2

test: $(INSTALLED)
	$(PYTEST) $(TESTS)

# Adds the full products of models and layouts, the soak tests, and gpu-check on the CPU.
test-all: $(INSTALLED)
	$(PYTEST) -m 'not download' $(TESTS)

test-download: $(INSTALLED)
	$(BIN)/pytest --quiet -m download $(TESTS)

# Neither of the next two installs anything, so they also work where there is no package index.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

test-gpu:
	ISOTRON_TEST_GPU=1 $(PYTHON) -m pytest --quiet -rs -m 'not download' tests/*/test_*_parity.py tests/engine/test_layouts.py

# antlr4 has no wheel of its own. megatron-core's dependencies are left out, because torch is one of them.
wheels:
	rm -rf .whl
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir .whl 'antlr4-python3-runtime==4.9.*'
	$(DOWNLOAD) --no-deps 'megatron-core>=0.16.1,<0.22'
	$(DOWNLOAD) --find-links .whl 'hydra-core>=1.3.2,<1.4' 'pydantic>=2.7,<3' $(ALSO)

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
