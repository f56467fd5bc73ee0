PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= dev,lint
JOBS ?= 4
BIN := $(VENV)/bin
# The stubs come from an old generator, in an environment of its own: its output loads on every
# protobuf from 4.21 on, and users' frameworks pin protobuf. It has wheels up to Python 3.12.
PROTOC := .venv-protoc/bin/python -m grpc_tools.protoc -Iprotos
PROTOS := $(wildcard protos/tensord/v1/*.proto)
SERVICES := $(wildcard protos/tensord/v1/*_service.proto)
generate = $(PROTOC) --python_out=$(1) --pyi_out=$(1) $(PROTOS) && \
	$(PROTOC) --grpc_python_out=$(1) $(SERVICES)

.PHONY: bench run install test test-oldest lint format stubs check-stubs

run: install
	$(BIN)/tensord serve $(ARGS)

install: $(VENV)/installed

test: install
	$(BIN)/pytest --numprocesses $(JOBS) --dist worksteal $(ARGS)

# The tests as a newcomer runs them, and then those that this skipped, with PyTorch and its friends.
.PHONY: test-torch
TORCH ?= torch==2.13.0
test-torch:
	mkdir -p build
	$(MAKE) test ARGS="--list-skipped build/skipped $(ARGS)"
	[ ! -s build/skipped ] || $(MAKE) test VENV=.venv-torch EXTRAS=dev \
		PINS="$(TORCH) transformers accelerate peft trl" ARGS="$$(xargs < build/skipped)"

# A part of the tests again, on Python 3.10 and the lowest releases that pyproject.toml admits.
OLDEST_PYTHON ?= python3.10
OLDEST_TESTS := tests/client/test_dense.py tests/client/test_exactness.py tests/rpc/test_contract.py \
	tests/rpc/test_frames.py tests/rpc/test_stubs.py tests/cli/test_files.py tests/cli/test_commands.py \
	tests/model/test_bad_input.py tests/model/test_paddle.py tests/gpu/test_gpu_bad_input.py \
	tests/cluster/test_damage.py tests/snapshots/test_restore.py
test-oldest:
	$(MAKE) test VENV=.venv-oldest EXTRAS=dev PYTHON=$(OLDEST_PYTHON) ARGS="$(OLDEST_TESTS) $(ARGS)" \
		PINS="$$($(PYTHON) scripts/floors.py)"

# The examples that run real models, for about three minutes. They need etcd.
.PHONY: test-examples test-jax test-verl test-vllm
test-examples:
	$(MAKE) test EXTRAS=dev,lint,transformers JOBS=0 ARGS="tests/heavy/test_examples.py $(ARGS)"

# Kills a server 1,000 times under a million calls, fuzzes its journal, and runs the cluster's
# state machine for 10,000 steps. It takes most of an hour.
.PHONY: soak
soak: install
	$(BIN)/pytest -s --timeout 0 tests/restarts -k "soak or fuzz" --soak-kills 1000 --soak-calls 1000 $(ARGS)
	$(BIN)/pytest --timeout 0 tests/queues -k under_kills --queue-items 100000 $(ARGS)
	$(BIN)/pytest --numprocesses 2 tests/cluster/test_machine.py --machine-seeds 100 $(ARGS)
	$(BIN)/pytest --numprocesses 2 tests/cluster/test_shard_faults.py --all-faults $(ARGS)

# Fuzzes the compiled codec under the address and undefined-behaviour sanitizers.
FUZZ_SECONDS ?= 60
.PHONY: fuzz
fuzz:
	mkdir -p build
	$(CC) -std=gnu11 -g -O1 -Wall -Wextra -Werror -fsanitize=address,undefined \
		-fno-sanitize-recover=all -o build/fuzz_codec tests/fuzz_codec.c
	build/fuzz_codec $(FUZZ_SECONDS) $(ARGS)

# Each of these packages has an environment of its own. $(1) is its name, and $(2) what pip gets.
heavy = $(MAKE) test VENV=.venv-$(1) EXTRAS=dev JOBS=0 PINS="$(2)" ARGS="tests/heavy/test_$(1).py $(ARGS)"
test-jax:
	$(call heavy,jax,jax==0.10.2)

# With transformers 5.10 as verl has it, the oldest that tensord admits.
test-verl:
	$(call heavy,verl,torch==2.13.0 verl==0.9.1 fastapi uvicorn) PYTEST_ADDOPTS=tests/sharing/test_transformers.py

test-vllm: .venv-vllm/vllm
	$(call heavy,vllm,torch==2.13.0)
	PYTHONPATH=.venv-vllm/newest .venv-vllm/bin/pytest tests/heavy/test_vllm_newest.py $(ARGS)

.venv-vllm/vllm:
	$(MAKE) install VENV=.venv-vllm EXTRAS=dev PINS=torch==2.13.0
	.venv-vllm/bin/python scripts/install_cpu_vllm.py
	.venv-vllm/bin/pip install --quiet --no-deps --upgrade --target .venv-vllm/newest vllm==0.36.0
	touch $@

# Builds docker/Dockerfile with buildah, and uses a server started from it. Needs root.
IMAGE_DIR ?= build/image
.PHONY: test-image
test-image: install
	PYTHON=$(abspath $(BIN))/python scripts/build_image.sh $(IMAGE_DIR)
	$(BIN)/python scripts/check_image.py $(IMAGE_DIR)

# The peers bring many packages, so they have an environment of their own. They need Redis and etcd.
bench:
	$(MAKE) install VENV=.venv-bench EXTRAS=bench
	.venv-bench/bin/python -W ignore -m benchmarks $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

stubs: .venv-protoc/installed
	$(call generate,client)

check-stubs: .venv-protoc/installed
	rm -rf build/stubs && mkdir -p build/stubs
	$(call generate,build/stubs)
	diff -r -x __init__.py -x __pycache__ build/stubs/tensord/v1 client/tensord/v1

$(VENV)/installed: pyproject.toml client/tensord/_common/kernels.c
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$(EXTRAS)]' $(PINS)
	touch $@

.venv-protoc/installed:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install --quiet grpcio-tools==1.62.3 'setuptools<80'
	touch $@
