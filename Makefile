PYTHON ?= python3
BIN := .venv/bin
MVN := mvn --batch-mode --quiet

.PHONY: parity test test-all test-cuda mutate lint format junit java chromium

parity: java
	$(BIN)/pytest parity_tests

test: lint junit chromium
	$(BIN)/pytest parity_tests
	$(BIN)/pytest tests --numprocesses=2

test-all: test
	$(BIN)/pytest parity_tests -m long
	$(BIN)/pytest tests -m long
	$(BIN)/python -m tests.ports.seed_table

test-cuda: java
	$(BIN)/pytest tests -m cuda

mutate: java
	$(BIN)/python -m tests.mutation reference
	$(BIN)/python -m tests.mutation java

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: java
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(MVN) -Plint,benchmarks spotless:apply

junit: .venv/installed
	$(BIN)/python -m tests.java.checked_build

# The HTML pages are tested in it.
chromium:
	@{ command -v chromium || command -v chromium-browser || command -v google-chrome; } > /dev/null || \
	  { echo "Installing Chromium" && apt-get update -qq && apt-get install -y -qq chromium > /dev/null; } || \
	  { echo "Install Chromium, for example with: sudo apt-get install chromium"; exit 2; }

# Also what names a missing JDK or Maven.
java: .venv/installed
	@$(BIN)/amp-parity classpath > /dev/null

# Compiled now, or where Python may write no bytecode, every child process compiles torch anew.
.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "Python 3.11 or later is needed. Name one: make PYTHON=python3.11"; exit 2; }
	@echo "Installing the pinned Python packages into .venv (torch is a download of several GB)"
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint constraints.txt --editable '.[dev]'
	touch $@
