# Each target sets up what it needs. PYTHON chooses the interpreter (3.14).
PYTHON ?= python3.14
BIN := .venv/bin
RUN := runs/demo
# SLOW=1 adds the longest checks to test, cluster and parity.
QUICK := $(if $(SLOW),,-m 'not slow')

.PHONY: install demo test cluster parity parity-full bench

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
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 4 --dist loadfile $(QUICK)

# Jobs of several processes, and the launch scripts. Their checks need shellcheck, slurm-wlm and munge.
cluster: install
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile cluster $(QUICK)

# PyTorch and transformers live in an environment of their own. Where PyTorch's default build is for CUDA,
# PIP_EXTRA_INDEX_URL can name the index of its CPU build.
PEER := .venv-peer/bin

.venv-peer/installed: pyproject.toml constraints.txt parity/requirements.txt
	$(PYTHON) -m venv .venv-peer
	$(PEER)/python -m pip install --quiet --constraint constraints.txt --constraint parity/requirements.txt uv torch
	$(PEER)/uv pip install --quiet --python $(PEER)/python --constraint constraints.txt \
		--requirement parity/requirements.txt --editable '.[dev]'
	touch $@

parity: .venv-peer/installed
	$(PEER)/pytest --quiet --numprocesses 2 --dist loadfile parity $(QUICK)

parity-full: .venv-peer/installed
	$(PEER)/pytest --quiet --capture no --full parity/test_published.py parity/test_training.py parity/test_methods.py parity/test_bart.py
	$(PEER)/pytest --quiet --full parity/test_fine_tuned.py -k published

# DATA is a folder of public data sets, which bench/table.py lists. ROWS chooses among its rows.
bench: install .venv-peer/installed
	$(PEER)/uv pip install --quiet --compile-bytecode --python $(PEER)/python --requirement bench/requirements.txt
	$(BIN)/python bench/table.py '$(DATA)' $(ROWS) --peer $(PEER)/python
