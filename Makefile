PYTHON ?= python3
GPU_PYTHON_VERSION ?= 3.12
GPU_ARCH ?= x86_64
GPU_OUTPUT ?= build/gpu
BIN := .venv/bin
PACKAGES := checkpoint common configs data modeling parallel tasks training
TIMEOUT := $(if $(shell command -v timeout),timeout 600)
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test test-e2e regression regression-rewrite gpu gpu-wheels gpu-dry lint format setup

demo: .venv/core  ## Train a tiny Qwen3 on two FSDP2 ranks on the CPU, then ask it a question
	CUDA_VISIBLE_DEVICES= $(TIMEOUT) $(BIN)/torchrun --nproc_per_node=2 \
		--rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 \
		tasks/train_text.py configs/text/demo.yaml --train.checkpoint.overwrite
	$(BIN)/isotrain generate output/demo/model --prompt "What is the capital of Kenya?"

test: setup  ## The quick suite: a case of every behaviour, on tiny models
	$(BIN)/pytest -n 2 --dist worksteal

test-e2e: setup  ## The rest: full matrices of layouts and families, compilation, kills, torchrun and real models
	$(BIN)/pytest -m e2e -n 2 --dist loadgroup

regression: setup  ## Every task in every sharding mode through `isotrain regress`
	bash tests/regression/run.sh

regression-rewrite: setup  ## Replace the stored curves, after a change that is meant to move them
	REWRITE=1 bash tests/regression/run.sh
	REWRITE=1 bash tests/e2e/sft.sh

gpu:  ## On a GPU machine, with no download: speeds and a profile in ten minutes, then tests. Takes PARTS and REHEARSE=1
	@$(PYTHON) benchmarks/gpu.py --output "$(GPU_OUTPUT)" $(if $(filter-out 0,$(REHEARSE)),--rehearse) $(PARTS)

gpu-wheels:  ## Before `make gpu`, where there is a network: fetch into wheels/ what a GPU machine may lack
	rm -f wheels/*.whl
	$(PYTHON) -m pip download --quiet --no-deps --only-binary=:all: --python-version $(GPU_PYTHON_VERSION) \
		$(foreach tag,_2_28 _2_24 2014,--platform manylinux$(tag)_$(GPU_ARCH)) --dest wheels -r requirements-gpu.txt

gpu-dry: setup  ## With no GPU: every task and layout on fake CUDA tensors, then the counts of a step against their budgets
	$(BIN)/pytest -m dry
	PYTHONPATH=tests $(BIN)/python -m dry.report

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: setup
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

setup: .venv/dev $(PACKAGES:%=build/types/isotrain/%)

.venv/core: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt -e .
	touch $@

.venv/dev: .venv/core requirements-dev.txt
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

# Type checkers can't follow the mapping of folders to isotrain.* in pyproject.toml, so they get links.
build/types/isotrain/%:
	mkdir -p $(@D)
	touch $(@D)/__init__.py
	ln -sfn ../../../$* $@
