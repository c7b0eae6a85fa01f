# Everything is installed into .tools/, so each target works alone on a bare machine.
PYTHON ?= python3
BIN := .tools/venv/bin
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/programs/bin:$(PATH):/usr/sbin

.PHONY: demo fleet test quick lint bench wasm

demo: .tools/installed
	$(BIN)/exeat demo

fleet: .tools/fleet-installed
	@exec $(BIN)/python scripts/fleet.py

.tools/fleet-installed: pyproject.toml
	$(PYTHON) scripts/setup.py venv fleet
	touch $@ .tools/installed

# Three workers for two cores, since many tests spend their time waiting.
test:
	$(MAKE) -j 2 .tools/system-installed lint
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

# The unit tests, and the conformance suite on one engine and one way in.
quick: .tools/dev-installed .tools/programs-installed
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow" --ignore tests/e2e --ignore tests/runtimes \
		-k "not conformance or auto-connect"

lint: .tools/dev-installed .tools/programs-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	opa test policies/rego
	regal lint policies/rego
	regal lint examples

bench: .tools/dev-installed .tools/system-installed
	$(BIN)/python -m bench $(ARGS)

wasm: .tools/dev-installed .tools/programs-installed
	$(BIN)/python scripts/build_wasm.py

.tools/installed: pyproject.toml
	$(PYTHON) scripts/setup.py venv
	touch $@

.tools/dev-installed: pyproject.toml
	$(PYTHON) scripts/setup.py venv dev
	touch $@ .tools/installed

.tools/programs-installed: scripts/programs.txt | .tools/dev-installed
	$(PYTHON) scripts/setup.py programs
	touch $@

.tools/system-installed: scripts/system-packages.sh scripts/vm-kernel.sh
	sh scripts/system-packages.sh
	sh scripts/vm-kernel.sh
	mkdir -p .tools && touch $@
