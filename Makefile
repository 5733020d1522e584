# Each target sets up the environment that it needs, at the versions in constraints.txt.
PYTHON ?= python3
# `make serve RUNTIME=gpu` installs onnxruntime-gpu. ARGS go to `ap2 serve` or to pytest.
RUNTIME ?= cpu
SERVE := .venv-$(RUNTIME)
DEV := .venv
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard service/kernels/*)

.PHONY: serve test lint check-uncertainty

serve: $(SERVE)/.installed
	$(SERVE)/bin/ap2 serve $(ARGS)

test: $(DEV)/.installed
	$(DEV)/bin/pytest $(ARGS)

lint: $(DEV)/.installed
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/mypy

check-uncertainty: $(DEV)/.installed
	$(DEV)/bin/python benchmarks/uncertainty.py $(ARGS)

$(SERVE)/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(SERVE)
	AP2_BUILD_CUDA=$(if $(filter gpu,$(RUNTIME)),1,0) $(SERVE)/bin/pip install -c constraints.txt -e '.[$(RUNTIME)]'
	touch $@

$(DEV)/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install -c constraints.txt -e '.[cpu,zoo,dev]'
	touch $@
