# Each target sets up what it needs. PYTHON chooses the interpreter (3.11 or newer).
PYTHON ?= python3
BIN := .venv/bin
RUN := runs/demo

.PHONY: install demo test bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/plm train demo out=$(RUN)
	$(BIN)/plm evaluate $(RUN)
	$(BIN)/plm fill-mask $(RUN) 'Return the [MASK] of elements in the array.' --top 3
	$(BIN)/plm fill-mask $(RUN) 'Returns True if the file exists, False [MASK].' --top 3

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4

# PyTorch and transformers live apart from the package. pip chooses PyTorch's build.
PEER_PYTHON ?= $(PYTHON)

.venv-peer/installed: bench/requirements.txt
	$(PEER_PYTHON) -m venv .venv-peer
	.venv-peer/bin/python -m pip install --quiet --requirement bench/requirements.txt
	touch $@

bench: install .venv-peer/installed
	$(BIN)/python bench/step.py --peer .venv-peer/bin/python
	$(if $(TEXT),$(BIN)/python bench/data.py '$(TEXT)',@echo 'Add TEXT=FOLDER to time preparation and input too.')
