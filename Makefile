PYTHON ?= python3
BIN := .venv/bin
SGLANG_VERSION ?= 1.0.1
SGLANG_ENV ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/rollout-service/sglang-$(SGLANG_VERSION)
WITH_SGLANG := ROLLOUT_SGLANG_PYTHON=$(SGLANG_ENV)/bin/python
KILLS ?= 200

.PHONY: install demo demo-sglang train lint test test-slow test-sglang chaos bench-memory sglang-cpu

install: .venv/installed

.venv/installed: pyproject.toml deploy/constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint deploy/constraints.txt --editable '.[dev,plot]'
	touch $@

sglang-cpu:
	PYTHON=$(PYTHON) deploy/sglang-cpu/install.sh $(SGLANG_ENV) $(SGLANG_VERSION)

demo: install
	$(BIN)/rollout-service run demo --batches 2 http.port=0 $(ARGS)

demo-sglang: install sglang-cpu
	$(WITH_SGLANG) $(BIN)/rollout-service run demo --batches 2 http.port=0 engine.kind=sglang $(ARGS)

train: install
	$(WITH_SGLANG) $(BIN)/python -m rollout_service.trainers.grpo demo $(ARGS) --plot runs/reward.png

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: install
	$(BIN)/pytest tests/unit tests/service

test-slow: install
	$(BIN)/pytest tests/slow

test-sglang: install sglang-cpu
	$(WITH_SGLANG) $(BIN)/pytest tests/sglang

chaos: install
	$(BIN)/python -m tests.support.chaos --kills $(KILLS) $(ARGS)

bench-memory: install
	$(BIN)/python -m tests.bench.memory $(ARGS)
