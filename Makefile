PYTHON ?= python3
OUTPUT ?= demo/$(shell date +%Y%m%d-%H%M%S)
BIN := .venv/bin

.PHONY: setup demo test lint docs

setup: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@

demo: setup
	$(BIN)/provenance quickstart --output $(OUTPUT)

# Processes with one thread each get far more out of a few cores than one process with many.
# The tunables make glibc reuse the memory of freed tensors, in huge pages, which avoids most page faults.
test: export GLIBC_TUNABLES := glibc.malloc.mmap_threshold=0x2000000:glibc.malloc.trim_threshold=0x20000000:glibc.malloc.hugetlb=1
test: setup
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n logical --maxprocesses 4 --dist loadgroup --no-loadscope-reorder

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: setup
	$(BIN)/mkdocs build --strict
