# env-NAME has nox bring that entry of noxfile.py up to date. ARGS go to the program that a command runs.
PYTHON ?= python3
RUNTIME ?= cpu
IMAGE ?= ap2serve:$(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
ENGINE ?= $(shell docker info > /dev/null 2>&1 && echo docker || echo buildah)
# These three are folders of packages, which only the commands that ask for them can import.
BIN = $(patsubst env-%,PYTHONPATH="$(CURDIR)/build/%",$(filter env-timm env-laplace env-statsmodels,$^)) .venv/bin
BENCHMARKS = $(BIN)/python -m benchmarks
DEPLOY_TEST := .venv-deploy/bin/pytest -rP --disable-plugin-autoload
export ORT_DISABLE_TELEMETRY := 1
.PHONY: serve help test lint image sanitize fuzz

serve: env-$(RUNTIME)  ## Serve the built-in model on port 8000. RUNTIME=gpu uses a GPU.
	.venv-$(RUNTIME)/bin/ap2 serve $(ARGS)
help:  ## Show this list. ARGS="..." passes options on, and docs/architecture.md has the other commands.
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-11s %s\n", $$1, $$2}' $(MAKEFILE_LIST)
test: env-dev  ## Run the tests.
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist loadfile $(ARGS)
lint: env-dev  ## Run ruff, import-linter and mypy.
	$(BIN)/ruff check . && $(BIN)/ruff format --check . && $(BIN)/lint-imports --no-cache --no-logo && $(BIN)/mypy
image:  ## Build the container image for CPUs. image-gpu builds the one for GPUs.
	docker/build.sh $(ENGINE) cpu $(IMAGE)
image-gpu: ; docker/build.sh $(ENGINE) gpu $(IMAGE)-gpu
env-%: .venv-nox/bin/nox ; @$< --session $*
.venv-nox/bin/nox: ; $(PYTHON) -m venv .venv-nox && .venv-nox/bin/pip install --quiet -c constraints.txt nox

test-timm: env-timm ; TEST_TIMM=1 $(BIN)/pytest tests/timm $(ARGS)
test-installs: env-dev ; TEST_INSTALLS=1 $(BIN)/pytest tests/test_packaging.py $(ARGS)
test-oldest: env-oldest ; TEST_TIMM=1 .venv-oldest/bin/pytest -W ignore::DeprecationWarning $(ARGS)
test-cluster: env-cluster ; .venv-cluster/bin/pytest tests/cluster $(ARGS)
test-clients: env-dev env-kserve env-mlserver ; CLIENT_ENVIRONMENTS=.venv-client- $(BIN)/pytest tests/clients $(ARGS)
test-cuda-stand-in: env-stand-in-libraries env-tiny-vit env-tiny-backbones
	LD_LIBRARY_PATH="$(CURDIR)/.venv-stand-in/stand-in:$(CURDIR)/.venv-stand-in/stand-in/cudnn" .venv-stand-in/bin/pytest tests/cuda_stand_in $(ARGS)
test-deploy: env-deploy env-deploy-tools
	PATH="$(CURDIR)/build/deploy-tools/bin:$$PATH" $(DEPLOY_TEST) $(filter-out tests/deploy/test_image%,$(wildcard tests/deploy/test_*.py)) $(ARGS)
test-image: image env-deploy ; ENGINE=$(ENGINE) IMAGE=$(IMAGE) $(DEPLOY_TEST) tests/deploy/test_image_cpu.py $(ARGS)
test-image-gpu: image-gpu env-deploy ; ENGINE=$(ENGINE) IMAGE=$(IMAGE)-gpu $(DEPLOY_TEST) tests/deploy/test_image_gpu.py $(ARGS)
stand-in-base: ; docker/stand-in-base.sh localhost/debian-stand-in
sanitize: env-dev ; service/kernels/sanitize.sh .venv/bin/python
check-ort-api: ; $(CXX) -std=c++17 -fsyntax-only -I "$(ORT_INCLUDE)" service/kernels/check_ort_api.cc

# The benchmarks, a line each. docs/measurements/ has their figures.
check-promises: env-timm ; $(BENCHMARKS).promises $(ARGS)
check-few-labels: env-dev ; $(BENCHMARKS).few_labels $(ARGS)
check-uncertainty check-decisions: check-%: env-dev ; $(BENCHMARKS).$* $(ARGS)
check-review-loop: env-dev ; $(BENCHMARKS).review_loop $(ARGS)
check-coverage-alert: env-dev ; $(BENCHMARKS).coverage_alert
check-drift: env-timm ; $(BENCHMARKS).drift $(ARGS)
check-own-model: env-dev ; $(BENCHMARKS).own_model.small $(ARGS)
check-sources: env-timm ; $(BENCHMARKS).own_model.sources $(ARGS)
check-laplace: env-laplace ; $(BENCHMARKS).own_model.against_laplace $(ARGS)
bench-posterior bench-resnets: bench-%: env-timm ; $(BENCHMARKS).own_model.$* $(ARGS)
bench-footprint: env-dev ; $(BENCHMARKS).own_model.footprint $(ARGS)
bench-transformer: env-dev ; $(BENCHMARKS).transformer $(ARGS)
bench-frontier bench-precision: bench-%: env-dev ; $(BENCHMARKS).speed.$* $(ARGS)
bench-int8: env-timm ; $(BENCHMARKS).speed.int8 $(ARGS)
bench-passes bench-scaling: bench-%: env-speed ; $(BENCHMARKS).speed.$* $(ARGS)
bench-sampling: env-speed env-peers ; $(BENCHMARKS).speed.sampling $(ARGS)
bench-throughput bench-photo-throughput: bench-%: env-dev env-peers ; $(BENCHMARKS).speed.$(subst -,_,$*) $(ARGS)
gpu-report: env-gpu-dev ; .venv-gpu-dev/bin/python -m benchmarks.speed.gpu $(ARGS)
bench-load bench-shortcuts bench-store: bench-%: env-dev ; $(BENCHMARKS).serving.$* $(ARGS)
bench-photo-load: env-dev ; $(BENCHMARKS).serving.photos $(ARGS)
check-schema: env-fuzzers ; $(BENCHMARKS).serving.schema $(ARGS)
fuzz: env-fuzzers ; $(BENCHMARKS).serving.fuzz $(ARGS)
bench-archive: env-cluster ; .venv-cluster/bin/python -m benchmarks.archive.speed $(ARGS)
check-selection check-wrong-labels: check-%: env-timm ; $(BENCHMARKS).archive.$(subst -,_,$*) $(ARGS)
bench-training-%: env-timm ; $(BENCHMARKS).training.$* $(ARGS)
reproduce-extrapolation: env-statsmodels ; $(BENCHMARKS).papers.extrapolation $(ARGS)
reproduce-%: env-dev ; $(BENCHMARKS).papers.$(subst -,_,$*) $(ARGS)
