PYTHON ?= python3
BIN := .venv/bin
MVN := mvn --batch-mode --quiet

.PHONY: parity test test-all lint format junit java

parity: java
	$(BIN)/pytest parity_tests

test: lint junit
	$(BIN)/pytest parity_tests
	$(BIN)/pytest tests --numprocesses=2

test-all: test
	$(BIN)/pytest tests -m long

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: java
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(MVN) -Plint spotless:apply

junit: java
	@echo "Running Spotless, Error Prone and JUnit"
	rm -rf java/*/target
	mvn --batch-mode --no-transfer-progress -Plint test

# Also what names a missing JDK or Maven.
java: .venv/installed
	@$(BIN)/amp-parity classpath > /dev/null

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
	  { echo "Python 3.11 or later is needed. Name one: make PYTHON=python3.11"; exit 2; }
	@echo "Installing the pinned Python packages into .venv (torch is a download of several GB)"
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable '.[dev]'
	touch $@
