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

# The kernels: docs/ops.md. Speed: docs/speed.md. GPUs: docs/gpu.md.
.PHONY: sanitize check-ort-api test-installs bench-passes bench-sampling bench-scaling bench-throughput \
	bench-frontier bench-precision gpu-report
PEERS := .venv-peers
GPU_DEV := .venv-gpu-dev

sanitize: $(DEV)/.installed
	service/kernels/sanitize.sh $(DEV)/bin/python

# ORT_INCLUDE is the folder that holds onnxruntime_c_api.h.
check-ort-api:
	$(CXX) -std=c++17 -fsyntax-only -I "$(ORT_INCLUDE)" service/kernels/check_ort_api.cc

test-installs: $(DEV)/.installed
	TEST_INSTALLS=1 $(DEV)/bin/pytest tests/test_packaging.py $(ARGS)

bench-passes bench-sampling bench-scaling: build/speed/.exported
bench-sampling bench-throughput: $(PEERS)/.installed
bench-passes bench-sampling bench-scaling bench-throughput bench-frontier bench-precision: $(DEV)/.installed
	$(DEV)/bin/python -m benchmarks.speed.$(@:bench-%=%) $(ARGS)

# Failed tests do not stop the timings, since both belong in the report.
gpu-report: $(GPU_DEV)/.installed
	$(GPU_DEV)/bin/ap2 bench --device cuda --batch 1 --rounds 1
	$(GPU_DEV)/bin/python -m benchmarks.speed.bundles all-cnn
	$(GPU_DEV)/bin/pytest -q -rs tests/kernels > build/gpu-tests.txt; tests=$$?; \
	$(GPU_DEV)/bin/python -m benchmarks.speed.gpu > build/gpu-speed.md; speed=$$?; \
	cat build/gpu-tests.txt build/gpu-speed.md; exit $$((tests | speed))

build/speed/.exported: $(DEV)/.installed $(shell find model_zoo/ap2zoo service/ap2serve/ops -name '*.py')
	$(DEV)/bin/python -m benchmarks.speed.bundles
	touch $@

$(PEERS)/.installed: benchmarks/speed/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install -r $<
	$(PEERS)/bin/pip install --no-deps baal==2.1.0
	touch $@

$(GPU_DEV)/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(GPU_DEV)
	$(GPU_DEV)/bin/pip install -c constraints.txt -e '.[gpu,zoo,dev]'
	touch $@
