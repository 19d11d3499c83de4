PYTHON ?= python3
DEVICE ?= cuda
PIP_FLAGS ?=
BIN := .venv/bin
LINKED := build/linked

.PHONY: run test test-slow test-all lint typecheck wheel-check bench gpu-check arm-check soak

run: .venv/installed
	$(BIN)/tinygpt sweep deployments/sweeps/first.toml

test: .venv/installed
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

test-slow: .venv/installed
	$(BIN)/pytest -n 4 --dist loadfile -m slow

test-all: test test-slow

lint: typecheck
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(LINKED) && ../../$(BIN)/lint-imports --no-logo --config ../../pyproject.toml --no-cache

# The checkers follow folders, not pyproject.toml's mapping, so they read a tree of links in the installed shape.
typecheck: .venv/installed
	mkdir -p $(LINKED)/tinygpt && find $(LINKED)/tinygpt -xtype l -delete
	cp -Rsf "$(CURDIR)"/tinygpt/. "$(CURDIR)"/flows "$(CURDIR)"/tasks "$(CURDIR)"/deployments $(LINKED)/tinygpt/
	cd $(LINKED) && ../../$(BIN)/mypy --config-file ../../pyproject.toml tinygpt

wheel-check: .venv/installed
	.ci/check-wheel

bench: .venv/installed
	$(BIN)/pip install --quiet -c constraints.txt -e ".[bench]"
	for name in gpt_kernel kernel "torch_engine --compiled" "torch_engine --large" analysis jobs overhead scale growth reading own_code tuning scaling ideas; do $(BIN)/python -m benchmarks.$$name || exit; done

gpu-check: .venv/installed
	$(BIN)/python -m benchmarks.gpu_check --device $(DEVICE)

arm-check: .venv/installed
	.ci/check-arm

soak: .venv/installed
	$(BIN)/python -m benchmarks.soak

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) -c constraints.txt -e ".[dev]"
	touch $@
