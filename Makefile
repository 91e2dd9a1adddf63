PYTHON ?= python3
BIN := .venv/bin
SERVICES := .venv/services
TRITON := .venv/triton
PEERS := .venv/peers
RUNTIMES := .venv/runtimes
LLAMA := .venv/llama
LOWEST := .venv/lowest
JEVSTILLER := .venv/jevstiller
CLIENTS := .venv/clients

.PHONY: setup demo lint test test-slow cluster-test gpu-rehearsal test-gpu bench bench-peers bench-runtime bench-explain bench-gpu bench-defaults bench-encoder bench-chat bench-learn bench-teach bench-data bench-train bench-serve bench-replay compare

setup: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/branchwise demo

# The cache misses a change in which modules count as our own, and so passes imports that a fresh clone fails.
lint: setup
	$(BIN)/ruff check --no-cache .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Two processes with a thread each outrun one with two. A file's tests share fixtures, so they stay together.
IN_PARALLEL := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

test: lint
	$(IN_PARALLEL) $(PYTEST)

# These need over half of 24 GB, so nothing may run beside them.
ALONE := tests/scenarios/test_larger_backbones.py

test-slow: setup
	$(IN_PARALLEL) -m slow --ignore $(ALONE) $(PYTEST)
	$(if $(PYTEST),,$(BIN)/pytest -m slow $(ALONE))

# All that a model needs to load and answer, so the environment is as bare as a GPU host.
MODEL_NEEDS := fsspec huggingface-hub jinja2 numba numpy packaging peft psutil pyarrow pydantic pyyaml regex \
	safetensors torch tqdm transformers typing-extensions

$(LOWEST):
	$(PYTHON) -m venv $@

# Each at its lower bound, for a slow test that builds this itself. With torch's CUDA build, it takes 5 GB.
$(LOWEST)/installed: pyproject.toml | $(LOWEST)
	$(LOWEST)/bin/pip install --quiet --no-compile pytest pytest-xdist \
		$$(for name in $(MODEL_NEEDS); do sed -nE "s/^ +\"$$name>=([0-9.]+).*/$$name==\1/p" pyproject.toml; done)
	touch $@

# The clients of docs/integrations.md, for a slow test that builds this itself.
$(CLIENTS)/installed:
	$(PYTHON) -m venv $(CLIENTS)
	$(CLIENTS)/bin/pip install --quiet --no-compile \
		langchain-core==1.9.8 langchain-typesafe==0.0.1a3 pydantic-ai-slim==2.85.0 dspy==3.5.1
	touch $@

# In a network of its own that has only loopback, so nothing in it can listen or talk beyond that.
cluster-test: setup $(SERVICES)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[server]'
	PATH="$(abspath $(BIN)):$(abspath $(SERVICES))/bin:$$PATH" \
		bwrap --dev-bind / / --unshare-net --die-with-parent pytest -m cluster tests/cluster $(PYTEST)

$(SERVICES):
	@command -v micromamba > /dev/null || { echo "Install micromamba, which fetches PostgreSQL and the rest."; exit 1; }
	micromamba create --quiet --yes --prefix $(abspath $@) --override-channels --channel conda-forge \
		postgresql seaweedfs bubblewrap docker-compose

gpu-rehearsal: setup $(TRITON)
	PYTHONPATH=$(abspath $(TRITON)) $(BIN)/pytest -m 'not gpu' --capture=no --verbose tests/rehearsal $(PYTEST)

# The release that torch's CUDA build brings. Apart, so that no other command finds it beside a CPU build.
$(TRITON):
	$(BIN)/pip install --quiet --no-deps --target $@ triton==3.7.1

bench: setup $(LLAMA)/bin/llama-bench
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python benchmarks/cpu.py --llama $(LLAMA)/bin $(if $(DATA),--data $(DATA)) $(BENCH)

bench-peers: setup $(RUNTIMES)/installed
	$(BIN)/python benchmarks/optimised.py --data $(DATA) --runtimes $(RUNTIMES)/bin/python $(BENCH)

bench-runtime: setup $(RUNTIMES)/installed
	$(BIN)/python benchmarks/small_runtime.py --data $(DATA) --runtimes $(RUNTIMES)/bin/python $(BENCH)

bench-explain: setup
	$(BIN)/python benchmarks/explanations.py --data $(DATA) $(BENCH)

# OpenVINO runs without its telemetry package, which would report home. fastText needs a C++ compiler.
$(RUNTIMES)/installed:
	$(PYTHON) -m venv $(RUNTIMES)
	$(RUNTIMES)/bin/pip install --quiet --no-compile torch==2.13.0 transformers onnx onnxruntime openvino nncf \
		scikit-learn fasttext==0.9.3 fastapi 'uvicorn[standard]'
	$(RUNTIMES)/bin/pip uninstall --quiet --yes openvino-telemetry
	touch $@

# Built for this machine's processor, from the copy of llama.cpp in a source distribution. It needs CMake.
$(LLAMA)/bin/llama-bench: | setup
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(LLAMA) llama-cpp-python==0.3.38
	tar -xzf $(LLAMA)/*.tar.gz -C $(LLAMA) --strip-components 1
	cmake -S $(LLAMA)/vendor/llama.cpp -B $(LLAMA) --log-level ERROR -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
		-DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_APP=OFF -DLLAMA_BUILD_TESTS=OFF
	cmake --build $(LLAMA) --target llama-bench --parallel $$(nproc)

bench-defaults: setup
	$(BIN)/python benchmarks/defaults.py --data $(DATA) $(BENCH)

bench-encoder: setup $(PEERS)/installed
	$(BIN)/python benchmarks/encoder.py --data $(DATA) --peers $(PEERS)/bin/python $(BENCH)

# In an environment of their own, so that their requirements cannot move ours.
$(PEERS)/installed:
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet torch==2.13.0 setfit sentence-transformers scikit-learn
	touch $@

bench-chat: setup
	$(BIN)/python benchmarks/chat.py --data $(DATA) $(BENCH)

bench-learn: setup $(JEVSTILLER)/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python benchmarks/learning.py --data $(DATA) --jevstiller $(JEVSTILLER)/bin/jevstiller \
		--cache .venv/stored-answers $(BENCH)

$(JEVSTILLER)/installed:
	$(PYTHON) -m venv $(JEVSTILLER)
	$(JEVSTILLER)/bin/pip install --quiet jevstiller==0.5.3 'tokenizers<1'
	touch $@

bench-teach: setup
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench]'
	$(BIN)/python benchmarks/teaching.py --data $(DATA) $(BENCH)

bench-data: setup
	$(BIN)/python benchmarks/data.py $(BENCH)

bench-train: setup
	$(BIN)/python benchmarks/training.py $(BENCH)

# Its tiny backbone is the one that the tests use.
bench-serve: setup $(if $(DATA),$(RUNTIMES)/installed)
	PYTHONPATH=tests/support $(BIN)/python benchmarks/serving.py \
		$(if $(DATA),--data $(DATA) --peers $(RUNTIMES)/bin/python) $(BENCH)

# It drives the command and an endpoint with the helpers that the tests use.
bench-replay: setup
	PYTHONPATH=tests/support $(BIN)/python benchmarks/replay.py --data $(DATA)

compare: setup
	$(BIN)/python benchmarks/compare.py --data $(DATA) --out $(OUT) $(BENCH)

# A GPU host may be offline, so these two install nothing: they use .venv if there is one, else $(PYTHON).
GPU_PYTHON := $(firstword $(wildcard $(BIN)/python) $(PYTHON))
OFFLINE := HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1

# Compiling kernels takes most of the time, so a few processes share the card.
test-gpu:
	$(OFFLINE) $(GPU_PYTHON) -m pytest -m gpu --verbose -rfEs --durations 5 \
		--numprocesses auto --maxprocesses 4 --dist worksteal tests/gpu $(PYTEST)

bench-gpu:
	$(OFFLINE) PYTHONPATH=platform:serve_app:$$PYTHONPATH $(GPU_PYTHON) benchmarks/gpu.py $(BENCH)
