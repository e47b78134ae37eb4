PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint deploy/constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile
SGLANG_VERSION ?= 1.0.1
SGLANG_ENV ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/rollout-service/sglang-$(SGLANG_VERSION)
WITH_SGLANG := ROLLOUT_SGLANG_PYTHON=$(SGLANG_ENV)/bin/python
KILLS ?= 200

.PHONY: install install-extras sglang-cpu demo demo-sglang train submit lint
.PHONY: test test-slow test-operate test-adapters test-sglang chaos bench bench-fleet bench-memory bench-sglang

install: .venv/installed

install-extras: .venv/extras-installed

.venv/installed: pyproject.toml deploy/constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[dev,plot]'
	touch $@

.venv/extras-installed: .venv/installed tests/requirements.txt tests/adapters/frameworks.txt
	$(PIP) --no-warn-conflicts --editable '.[trl,datasets,reasoning-gym,control]' --requirement tests/requirements.txt
	$(PIP) --no-deps --requirement tests/adapters/frameworks.txt
	touch $@

sglang-cpu:
	PYTHON=$(PYTHON) deploy/sglang-cpu/install.sh $(SGLANG_ENV) $(SGLANG_VERSION)

demo: install
	$(BIN)/rollout-service run demo --batches 2 http.port=0 $(ARGS)

demo-sglang: install sglang-cpu
	$(WITH_SGLANG) $(BIN)/rollout-service run demo --batches 2 http.port=0 engine.kind=sglang $(ARGS)

train: install
	$(WITH_SGLANG) $(BIN)/python -m rollout_service.trainers.grpo demo $(ARGS) --plot runs/reward.png

submit: install
	PATH="$(CURDIR)/$(BIN):$$PATH" deploy/submit.sh $(CONFIG) $(ARGS)

lint: install-extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo --no-cache
	$(BIN)/mypy

test: install
	$(PYTEST) tests/service tests/unit

test-slow: install-extras
	$(PYTEST) tests/slow

test-operate: install-extras
	$(PYTEST) tests/operate

test-adapters: install-extras
	$(PYTEST) tests/adapters

test-sglang: install sglang-cpu
	$(WITH_SGLANG) $(PYTEST) tests/sglang $(if $(filter 0.%,$(SGLANG_VERSION)),--ignore tests/sglang/test_diffusion.py)

chaos: install
	$(BIN)/python -m tests.support.chaos --kills $(KILLS) $(ARGS)

bench: install
	$(BIN)/python -m tests.bench.overhead
	$(BIN)/python -m tests.bench.core
	$(BIN)/python -m tests.bench.long_replies

bench-fleet: install
	$(BIN)/python -m tests.bench.fleet $(ARGS)

bench-memory: install
	$(BIN)/python -m tests.bench.memory
	$(BIN)/python -m tests.bench.large_samples
	$(BIN)/python -m tests.bench.large_rows

bench-sglang: install sglang-cpu
	$(WITH_SGLANG) $(BIN)/python -m tests.bench.bare_client
	$(WITH_SGLANG) $(BIN)/python -m tests.bench.full_memory $(ARGS)
