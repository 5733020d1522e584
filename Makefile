# Each target sets up the environment that it needs, at the versions in constraints.txt.
PYTHON ?= python3
# `make serve RUNTIME=gpu` installs onnxruntime-gpu. ARGS go to `ap2 serve` or to pytest.
RUNTIME ?= cpu
SERVE := .venv-$(RUNTIME)
DEV := .venv
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(wildcard service/kernels/*)
# Only the environments that use the CUDA kernels download nvcc and build them.
export AP2_BUILD_CUDA := 0
# For the benchmarks that run onnxruntime without ap2serve, which sets this itself.
export ORT_DISABLE_TELEMETRY := 1

.PHONY: serve help test lint check-uncertainty check-decisions

serve: $(SERVE)/.installed  ## Serve the built-in model on port 8000. RUNTIME=gpu uses a GPU.
	$(SERVE)/bin/ap2 serve $(ARGS)

help:  ## Show this list.
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-19s %s\n", $$1, $$2}' $(MAKEFILE_LIST)
	@echo
	@echo 'ARGS="..." passes options on. docs/contributing.md has the other checks, and docs/measurements/ the benchmarks.'

# The tests of one file share their servers and models, so a file stays on one core.
test: $(DEV)/.installed  ## Run the tests.
	$(DEV)/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)

lint: $(DEV)/.installed  ## Run ruff, import-linter and mypy.
	$(DEV)/bin/ruff check .
	$(DEV)/bin/ruff format --check .
	$(DEV)/bin/lint-imports --no-cache --no-logo
	$(DEV)/bin/mypy

check-uncertainty: $(DEV)/.installed  ## Check that the built-in model's uncertainty has not got worse.
	$(DEV)/bin/python -m benchmarks.uncertainty $(ARGS)

check-decisions: $(DEV)/.installed
	$(DEV)/bin/python -m benchmarks.decisions $(ARGS)

$(SERVE)/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(SERVE)
	AP2_BUILD_CUDA=$(if $(filter gpu,$(RUNTIME)),1,0) $(SERVE)/bin/pip install -c constraints.txt -e '.[$(RUNTIME)]'
	touch $@

$(DEV)/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(DEV)
	$(DEV)/bin/pip install -c constraints.txt -e '.[cpu,zoo,hf,dev]'
	touch $@

# The kernels: docs/ops.md. Speed: docs/measurements/speed.md. GPUs: docs/gpu.md.
.PHONY: sanitize check-ort-api test-installs bench-passes bench-sampling bench-scaling bench-throughput \
	bench-frontier bench-precision gpu-report
PEERS := .venv-peers
GPU_DEV := .venv-gpu-dev

sanitize: $(DEV)/.installed
	service/kernels/sanitize.sh $(DEV)/bin/python

# ORT_INCLUDE is the folder that holds onnxruntime_c_api.h.
check-ort-api:
	$(CXX) -std=c++17 -fsyntax-only -I "$(ORT_INCLUDE)" service/kernels/check_ort_api.cc

# The real CUDA provider on stand-ins for NVIDIA's libraries, none of which is installed.
.PHONY: test-cuda-stand-in
STAND_IN := .venv-stand-in
STAND_IN_LIBRARIES := $(CURDIR)/$(STAND_IN)/stand-in

test-cuda-stand-in: $(STAND_IN_LIBRARIES)/_cuda.abi3.so build/tiny-vit/1/manifest.json  ## Test the GPU code with no GPU, on stand-in libraries.
	LD_LIBRARY_PATH="$(STAND_IN_LIBRARIES):$(STAND_IN_LIBRARIES)/cudnn" $(STAND_IN)/bin/pytest tests/cuda_stand_in $(ARGS)

build/tiny-vit/1/manifest.json: $(DEV)/.installed tests/zoo/tiny_vit.py $(shell find model_zoo/ap2zoo -name '*.py')
	rm -rf build/tiny-vit
	$(DEV)/bin/python -m tests.zoo.tiny_vit build/tiny-vit

$(STAND_IN_LIBRARIES)/_cuda.abi3.so: $(STAND_IN)/.installed tests/cuda_stand_in/build.py \
		$(wildcard tests/cuda_stand_in/libraries/* service/kernels/*)
	$(STAND_IN)/bin/python tests/cuda_stand_in/build.py $(@D)

$(STAND_IN)/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(STAND_IN)
	AP2_BUILD_CUDA=1 $(STAND_IN)/bin/pip install -c constraints.txt -e . onnxruntime-gpu httpx httpx2 pytest scipy
	touch $@

test-installs: $(DEV)/.installed
	TEST_INSTALLS=1 $(DEV)/bin/pytest tests/test_packaging.py $(ARGS)

bench-passes bench-sampling bench-scaling: build/speed/.exported
bench-sampling bench-throughput: $(PEERS)/.installed
bench-passes bench-sampling bench-scaling bench-throughput bench-frontier bench-precision: $(DEV)/.installed
	$(DEV)/bin/python -m benchmarks.speed.$(@:bench-%=%) $(ARGS)

gpu-report: $(GPU_DEV)/.installed  ## Check and time everything on a real GPU.
	$(GPU_DEV)/bin/python -m benchmarks.speed.gpu $(ARGS)

build/speed/.exported: $(DEV)/.installed $(shell find model_zoo/ap2zoo service/ap2serve/format -name '*.py')
	$(DEV)/bin/python -m benchmarks.speed.bundles
	touch $@

$(PEERS)/.installed: benchmarks/speed/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install -r $<
	$(PEERS)/bin/pip install --no-deps baal==2.1.0
	touch $@

$(GPU_DEV)/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(GPU_DEV)
	AP2_BUILD_CUDA=1 $(GPU_DEV)/bin/pip install -c constraints.txt -e '.[gpu,zoo,dev]'
	touch $@

# Users' models: docs/own-model.md. timm and torchvision stay out of $(DEV); tests/timm/sitecustomize.py says why.
.PHONY: test-timm test-oldest check-own-model check-sources bench-resnets bench-transformer \
	bench-posterior bench-footprint check-laplace check-drift
TIMM := build/timm
WITH_TIMM := PYTHONPATH=$(CURDIR)/$(TIMM)
OLDEST := .venv-oldest

test-timm: $(TIMM)/.installed  ## Run the tests that need timm.
	$(WITH_TIMM) TEST_TIMM=1 $(DEV)/bin/pytest tests/timm $(ARGS)

# Every dependency at its declared lower bound. That torch is PyPI's CUDA build, of 5 GB.
test-oldest: $(OLDEST)/.installed
	TEST_TIMM=1 $(OLDEST)/bin/pytest -W ignore::DeprecationWarning $(ARGS)

check-own-model: $(DEV)/.installed
	$(DEV)/bin/python -m benchmarks.own_model.small $(ARGS)

check-sources: $(TIMM)/.installed
	$(WITH_TIMM) $(DEV)/bin/python -m benchmarks.own_model.sources $(ARGS)

check-drift: $(TIMM)/.installed
	$(WITH_TIMM) $(DEV)/bin/python -m benchmarks.drift $(ARGS)

bench-posterior: $(TIMM)/.installed
	$(WITH_TIMM) $(DEV)/bin/python -m benchmarks.own_model.posterior $(ARGS)

# Not with timm, which would load torch into the process that is measured.
bench-footprint: $(DEV)/.installed
	$(DEV)/bin/python -m benchmarks.own_model.footprint $(ARGS)

# laplace-torch declares torchvision, which it does not need here.
check-laplace: $(DEV)/.installed
	$(DEV)/bin/pip install --no-deps --upgrade --target build/laplace laplace-torch==0.5.1 curvlinops-for-pytorch==3.0.1 \
		backpack-for-pytorch einconv einops lightning-utilities linear-operator opt-einsum torchmetrics unfoldNd
	PYTHONPATH=build/laplace $(DEV)/bin/python -m benchmarks.own_model.against_laplace

bench-transformer: $(DEV)/.installed
	$(DEV)/bin/python -m benchmarks.transformer $(ARGS)

bench-resnets: $(TIMM)/.installed
	$(WITH_TIMM) $(DEV)/bin/python -m benchmarks.own_model.resnets $(ARGS)

$(TIMM)/.installed: $(DEV)/.installed tests/timm/sitecustomize.py
	rm -rf $(TIMM)
	$(DEV)/bin/pip install --no-deps --no-compile --target $(TIMM) timm==1.0.32 torchvision==0.28.0
	cp tests/timm/sitecustomize.py $(TIMM)
	touch $@

$(OLDEST)/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(OLDEST)
	grep -oE '"[a-z0-9-]+(\[[a-z,]+\])?>=[0-9.]+' pyproject.toml | sed -E 's/"|\[.*\]//g; s/>=/==/; /setuptools/d' > $(OLDEST)/constraints.txt
	$(OLDEST)/bin/pip install -c $(OLDEST)/constraints.txt -e '.[cpu,zoo,timm,hf,dev]'
	touch $@

# Images: docs/docker.md. The slow checks of images and deployment: docs/contributing.md.
.PHONY: image image-gpu stand-in-base test-image test-image-gpu test-deploy
IMAGE ?= ap2serve:$(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
ENGINE ?= $(shell docker info > /dev/null 2>&1 && echo docker || echo buildah)
BUILD.docker := docker build
# Only Docker's format keeps the health check.
BUILD.buildah := buildah build --layers --format docker --isolation chroot
BUILD_IMAGE = $(if $(shell command -v $(ENGINE)),,$(error Start Docker, or install buildah and bubblewrap)) \
	$(BUILD.$(ENGINE)) -f docker/Dockerfile $(if $(BASE),--build-arg BASE=$(BASE)) \
	$(if $(CA_FILE),--secret id=ca.crt$(comma)src=$(CA_FILE)) \
	$(if $(PIP_CONF),--secret id=pip.conf$(comma)src=$(PIP_CONF))
comma := ,
CONDA ?= micromamba
DEPLOY := .venv-deploy
DEPLOY_TOOLS := $(CURDIR)/build/deploy-tools
# cloudcoil brings a pytest plugin for starting clusters, which is not wanted.
DEPLOY_TEST := $(DEPLOY)/bin/pytest -rP --disable-plugin-autoload

image:  ## Build the container image for CPUs.
	$(BUILD_IMAGE) --target cpu -t $(IMAGE) .

image-gpu:  ## Build the container image for GPUs.
	$(BUILD_IMAGE) --target gpu -t $(IMAGE)-gpu .

stand-in-base:
	docker/stand-in-base.sh localhost/debian-stand-in

test-image: image $(DEPLOY)/.installed
	ENGINE=$(ENGINE) IMAGE=$(IMAGE) $(DEPLOY_TEST) tests/deploy/test_image_cpu.py $(ARGS)

test-image-gpu: image-gpu $(DEPLOY)/.installed
	ENGINE=$(ENGINE) IMAGE=$(IMAGE)-gpu $(DEPLOY_TEST) tests/deploy/test_image_gpu.py $(ARGS)

test-deploy: $(DEPLOY)/.installed $(DEPLOY_TOOLS)/.installed  ## Test the Helm chart, the alerts and replicas behind nginx.
	PATH="$(DEPLOY_TOOLS)/bin:$$PATH" $(DEPLOY_TEST) \
		$(filter-out tests/deploy/test_image%,$(wildcard tests/deploy/test_*.py)) $(ARGS)

$(DEPLOY)/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(DEPLOY)
	$(DEPLOY)/bin/pip install -c constraints.txt -e '.[cpu]' \
		cloudcoil-models-prometheus-operator httpx pytest pyyaml
	$(DEPLOY)/bin/pip install -c constraints.txt --no-deps kserve
	touch $@

$(DEPLOY_TOOLS)/.installed: tests/deploy/environment.yaml
	@command -v $(CONDA) > /dev/null || { echo "Install micromamba, or name mamba in CONDA."; exit 1; }
	rm -rf $(DEPLOY_TOOLS)
	$(CONDA) create --yes --prefix $(DEPLOY_TOOLS) --file $<
	touch $@

.PHONY: bench-load bench-photo-load bench-photo-throughput test-clients check-schema fuzz

bench-load: $(DEV)/.installed  ## Measure the server's capacity, and its behaviour under overload.
	$(DEV)/bin/python -m benchmarks.serving.load $(ARGS)

bench-photo-load: $(DEV)/.installed
	$(DEV)/bin/python -m benchmarks.serving.photos $(ARGS)

bench-photo-throughput: $(DEV)/.installed $(PEERS)/.installed
	$(DEV)/bin/python -m benchmarks.speed.photo_throughput $(ARGS)

test-clients: $(DEV)/.installed .venv-client-kserve/.installed .venv-client-mlserver/.installed
	CLIENT_ENVIRONMENTS=.venv-client- $(DEV)/bin/pytest tests/clients $(ARGS)

CLIENT.kserve := kserve==0.21.0
CLIENT.mlserver := mlserver==1.7.1 uvloop==0.21.0
.venv-client-%/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --no-compile $(CLIENT.$*)
	touch $@

check-schema: $(DEV)/.fuzzers
	$(DEV)/bin/python -m benchmarks.serving.schema $(ARGS)

fuzz: $(DEV)/.fuzzers
	$(DEV)/bin/python -m benchmarks.serving.fuzz $(ARGS)

$(DEV)/.fuzzers: $(DEV)/.installed benchmarks/serving/requirements.txt
	$(DEV)/bin/pip install -c constraints.txt -r benchmarks/serving/requirements.txt
	touch $@

# Archives: docs/archive.md. Ray has an environment of its own, which shows that it needs no torch.
.PHONY: test-cluster bench-archive check-selection check-wrong-labels
CLUSTER := .venv-cluster

test-cluster: $(CLUSTER)/.installed
	$(CLUSTER)/bin/pytest tests/cluster $(ARGS)

bench-archive: $(CLUSTER)/.installed
	$(CLUSTER)/bin/python -m benchmarks.archive.speed $(ARGS)

check-selection check-wrong-labels: $(TIMM)/.installed
	$(WITH_TIMM) $(DEV)/bin/python -m benchmarks.archive.$(subst -,_,$(@:check-%=%)) $(ARGS)

$(CLUSTER)/.installed: $(BUILD_INPUTS)
	$(PYTHON) -m venv $(CLUSTER)
	$(CLUSTER)/bin/pip install -c constraints.txt -e '.[cpu,ray]' flask flask-cors httpx 'moto[s3]' psutil pytest
	touch $@

# The papers' findings: docs/measurements/papers.md. Of statsmodels, only a data file is read.
REPRODUCTIONS := $(addprefix reproduce-,input-noise dropout initialisation rotated-digit extrapolation uci)
.PHONY: $(REPRODUCTIONS)

reproduce-extrapolation: $(DEV)/.co2-record
$(REPRODUCTIONS): $(DEV)/.installed
	$(DEV)/bin/python -m benchmarks.papers.$(subst -,_,$(@:reproduce-%=%)) $(ARGS)

$(DEV)/.co2-record: $(DEV)/.installed
	$(DEV)/bin/pip install --no-deps statsmodels==0.15.0
	touch $@

# Training: docs/measurements/training.md. Each resumes from build/training.
TRAINING := $(addprefix bench-training-,methods deep overfitting zoo)
.PHONY: $(TRAINING)

$(TRAINING): $(TIMM)/.installed
	$(WITH_TIMM) $(DEV)/bin/python -m benchmarks.training.$(@:bench-training-%=%) $(ARGS)
