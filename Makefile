PYTHON ?= python3
# A pip index to take torch and torchvision from, such as PyTorch's CPU-only one.
TORCH_INDEX ?=
MODELS ?=
ALL ?=
PORT ?=
MODEL ?= $(or $(firstword $(MODELS)),resnet18)
ARGS ?=
# A folder with the OCR detector and recogniser, or `test` for the copy that the tests use.
OCR_WEIGHTS ?=

BIN := .venv/bin
PIP_INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
INSTALLED := .venv/.installed
DEV_INSTALLED := .venv/.dev-installed
TEST_WEIGHTS := .servekit/ocr-test-weights
USES_TEST_WEIGHTS := $(if $(subst xtest,,x$(OCR_WEIGHTS)),,yes)
OCR_FOLDER := $(if $(USES_TEST_WEIGHTS),$(TEST_WEIGHTS),$(OCR_WEIGHTS))

.PHONY: setup archive serve stop loadtest tune study drills fleet-benchmark pipeline-benchmark gpu-check test test-slow test-unit test-study lint help java

setup: $(INSTALLED) samples/receipt.png ## Create .venv and the sample images

archive: setup $(if $(USES_TEST_WEIGHTS),$(TEST_WEIGHTS)/.written) ## Build model_store/*.mar (MODELS= or ALL=1, OCR_WEIGHTS=)
	$(BIN)/servekit archive $(if $(OCR_FOLDER),--ocr-weights "$(OCR_FOLDER)") $(if $(ALL),--all,$(MODELS))

serve: setup java ## Start TorchServe; returns once every model has answered (MODELS=, PORT=)
	$(BIN)/servekit serve --detach $(if $(PORT),--port $(PORT)) $(MODELS)

stop: $(INSTALLED) ## Stop this folder's server
	$(BIN)/servekit stop

loadtest: $(INSTALLED) ## Measure a served model (MODEL=resnet18, ARGS="--users 1,8,32")
	$(BIN)/servekit bench $(MODEL) $(ARGS)

tune: $(INSTALLED) java ## Find a built model's best settings (MODEL=resnet18, ARGS="--p99 200")
	$(BIN)/servekit tune $(MODEL) $(ARGS)

study: $(INSTALLED) java ## Measure servekit beside FastAPI, Triton and others (ARGS="--help")
	$(BIN)/python -m loadtests.study $(ARGS)

drills: $(INSTALLED) java ## Test a private server under load, faults and deploys (ARGS="--help")
	$(BIN)/python -m loadtests.drills $(ARGS)

fleet-benchmark: $(INSTALLED) java ## Measure 200 models in 3 GB, beside rivals (ARGS="--help")
	$(BIN)/servekit archive resnet18
	$(BIN)/python -m loadtests.fleet $(ARGS)

pipeline-benchmark: $(INSTALLED) java ## Measure ten models as one pipeline, beside rivals (ARGS="--help")
	$(BIN)/python -m loadtests.pipelines $(ARGS)

gpu-check: $(INSTALLED) ## Run the GPU tests and the engine benchmark; needs no Java
	$(PIP_INSTALL) pytest && PYTHON=$(BIN)/python sh scripts/gpu_check.sh

test: $(DEV_INSTALLED) java ## Run the tests
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "not slow and not rivals"

test-slow: $(DEV_INSTALLED) java ## Run the long proofs: drills, tuning, planning and the study
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m "slow and not rivals"

test-unit: $(DEV_INSTALLED) ## Run the tests that need no server, network or built archive
	$(BIN)/pytest tests/unit

test-study: $(DEV_INSTALLED) java ## Run the study's tests that install rival servers
	$(BIN)/pytest -m rivals

lint: $(DEV_INSTALLED) ## Run ruff, mypy and the import contracts
	$(BIN)/ruff check . && $(BIN)/ruff format --check . && $(BIN)/mypy && $(BIN)/lint-imports

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-10s %s\n", $$1, $$2}' Makefile

java:
	@sh scripts/ensure_java.sh

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) scripts/check_platform.py
	@echo "Installing into .venv; the first time takes a few minutes."
	$(PYTHON) -m venv .venv
	$(if $(TORCH_INDEX),$(PIP_INSTALL) --no-deps --index-url "$(TORCH_INDEX)" torch torchvision)
	$(PIP_INSTALL) --editable .
	@touch $@

$(DEV_INSTALLED): $(INSTALLED)
	$(PIP_INSTALL) --editable ".[dev]"
	@touch $@

$(TEST_WEIGHTS)/.written: scripts/ocr_test_weights.py $(DEV_INSTALLED)
	$(BIN)/python scripts/ocr_test_weights.py $(@D)
	@touch $@

samples/receipt.png: | $(INSTALLED)
	$(BIN)/python -m servekit.common.samples samples
