PYTHON ?= python3
VENV ?= .venv
# For example: make serve ARGS="HuggingFaceTB/SmolLM2-135M-Instruct --port 8080"
ARGS ?=
# The torch release that a new environment gets. Any from 2.11 works.
TORCH ?= torch==2.13.0
# Two files run at a time, so torch's idle threads must not spin. ARGS=-n0 runs one.
PYTEST = OMP_WAIT_POLICY=PASSIVE $(VENV)/bin/python -m pytest --numprocesses 2 --dist loadfile
# Every dependency but torch, pinned to its floor.
FLOORS = $(shell sed -n '/^dependencies/,/^]/{/"torch>/d;s/^ *"\([^>]*\)>=\([^,"]*\).*/\1==\2/p;}' pyproject.toml)

.PHONY: serve test test-slow test-floors lint

serve: $(VENV)/.serve
	$(VENV)/bin/logitd serve $(ARGS)

test: $(VENV)/.test
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)/.test
	$(PYTEST) -m slow $(ARGS)

# A selection that touches every dependency.
test-floors: $(VENV)/floors/.test
	$(VENV)/floors/bin/python -m pytest -m "not slow" $(ARGS) \
		tests/tokenization/test_loading.py tests/tokenization/test_templates.py \
		tests/tokenization/test_conformance.py tests/tokenization/test_reply.py \
		tests/server/test_text.py tests/server/test_connections.py tests/server/test_encoding.py \
		tests/engine/test_checkpoints.py
	$(VENV)/floors/bin/python -m pytest -k "offline or parquet or both_forms or damaged_rows or middle_part or haswell" -m "not slow" $(ARGS) \
		tests/engine/test_numbers.py tests/python/test_score_file.py tests/golden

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

$(VENV)/floors/.test: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet '$(TORCH)' $(FLOORS) --editable . hypothesis jsonschema openai pytest tiktoken
	touch $@
