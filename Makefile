PYTHON ?= python3
VENV ?= .venv
# For example: make serve ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --port 8080"
ARGS ?=
# The torch release that a new environment gets. Any from 2.11 works.
TORCH ?= torch==2.13.0

.PHONY: serve test test-slow lint

serve: $(VENV)/.serve
	$(VENV)/bin/logitd serve $(ARGS)

test: $(VENV)/.test
	$(VENV)/bin/python -m pytest -m "not slow" $(ARGS)

test-slow: $(VENV)/.test
	$(VENV)/bin/python -m pytest -m slow $(ARGS)

lint: $(VENV)/.test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

$(VENV)/.serve: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet '$(TORCH)' --editable .
	touch $@

$(VENV)/.test: $(VENV)/.serve
	$(VENV)/bin/pip install --quiet --editable '.[test,ray]'
ifeq ($(shell uname),Linux)
	$(VENV)/bin/pip install --quiet --no-deps --upgrade --target $(VENV)/triton-oldest triton==3.6.0
endif
	touch $@
