PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test
MAKEFLAGS += --no-print-directory
BIN := $(VENV)/bin
# Idle threads must not spin, since the workers share the cores.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses auto --maxprocesses 4
TORCH := torch==2.13.0
NATIVE_SOURCES := CMakeLists.txt $(shell find csrc -type f)

.PHONY: test lint demo bench run-benchmarks test-avx512 test-aarch64 gpu-check install

test: lint
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

demo: install
	$(BIN)/bitlean finetune sentence-transformers/all-MiniLM-L6-v2 examples/tickets_train.csv \
		--eval examples/tickets_eval.csv --epochs 20 --lr 1e-4 -o demo-model --overwrite
	$(BIN)/bitlean predict demo-model examples/tickets_new.txt --format csv

# The peers get an environment of their own: transformers imports torchao wherever it finds it.
bench:
	$(MAKE) VENV=.venv-bench EXTRAS=bench run-benchmarks

run-benchmarks: install
	$(BIN)/python -m benchmarks $(ARGS)

# In the environment of $(PYTHON), which must have bitlean with its test extra, so that it needs no network.
gpu-check:
	@$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch finds no CUDA device'"
	@bash -o pipefail -c '{ \
		echo "~~~"; $(PYTHON) -m bitlean info; \
		timeout 330 $(PYTHON) -m pytest -q --tb=short --numprocesses auto --maxprocesses 8 tests/backends/triton; \
		tests=$$?; echo "~~~"; \
		HF_HUB_OFFLINE=1 timeout 240 $(PYTHON) -u -m benchmarks gpu_speed && exit $$tests; \
	} 2>&1 | tee gpu-report.md'

# For x86 CPUs without AVX-512. Needs SIMDe's headers (Debian: libsimde-dev).
test-avx512: install
	cmake -S . -B build/emulated -DBITLEAN_EMULATE_AVX512=ON -DCMAKE_CXX_FLAGS_RELEASE=-O1
	cmake --build build/emulated --parallel 2
	TEST_LIBRARY=build/emulated/libbitlean.so $(PYTEST) tests/backends

# Only builds. Needs a cross-compiler (Debian: g++-aarch64-linux-gnu).
test-aarch64:
	cmake -S . -B build/aarch64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS=-Werror
	cmake --build build/aarch64 --parallel 2

install: $(VENV)/.installed

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH) scikit-build-core cmake ninja
	touch $@

# Without isolation, the build folder is reused and only changed sources are compiled.
$(VENV)/.installed: $(VENV)/.tools pyproject.toml $(NATIVE_SOURCES)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install --quiet --no-build-isolation \
		--editable ".[$(EXTRAS)]" $(TORCH)
	touch $@
