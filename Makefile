PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --constraint constraints.txt --editable

.PHONY: install run test lint bench

install: .venv/installed

run: install
	exec $(BIN)/yolod serve $(ARGS)

test: .venv/installed-dev
	OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy

bench: install
	$(INSTALL) '.[bench]'
	$(BIN)/python -m benchmarks.compare $(ARGS)

$(BIN)/pip: .python-version
	@command -v $(PYTHON) >/dev/null || { echo "yolod needs $(PYTHON); if it has another name: make PYTHON=PATH" >&2; exit 1; }
	$(PYTHON) -m venv --clear .venv

.venv/installed: pyproject.toml constraints.txt $(BIN)/pip
	$(INSTALL) '.[train]'
	@touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) '.[dev]'
	@# The tests' reference reader of Darknet files, which OpenCV 5 no longer has.
	$(BIN)/pip install --no-deps --upgrade --target .venv/opencv4 opencv-python-headless==4.14.0.94
	@# Clients under test, whose own requirements would replace httpx and opencv-python-headless.
	$(BIN)/pip install --no-deps --upgrade --target .venv/clients openapi-python-client==0.29.1 trackers==2.6.1
	@touch $@
