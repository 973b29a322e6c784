PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= test
MAKEFLAGS += --no-print-directory
BIN := $(VENV)/bin
# Idle threads must not spin, since the workers share the cores.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q --numprocesses auto --maxprocesses 4
SELECT ?= not exhaustive
WAYS ?= no-torch wheel git no-compiler
OPTIMIZE ?= -O1
CHECK_FLAGS := $(OPTIMIZE) -DBITLEAN_QUICK_BUILD
# Traps compile much faster than UBSan's messages. ASan reports them, and null pointers, with a stack.
SANITIZE := -O0 -fsanitize=address,undefined -fsanitize-undefined-trap-on-error -fno-sanitize=null
export ASAN_OPTIONS ?= handle_sigill=1:handle_sigtrap=1
# Few of the installed modules are ever imported, and those are compiled once, at first use.
unexport PYTHONDONTWRITEBYTECODE
PIP_INSTALL := $(BIN)/pip install --quiet --no-compile
TORCH ?= torch==2.13.0
# Those that have a floor in pyproject.toml and can be at it together. The newest pyarrow needs NumPy 2.
OLDEST = $(shell grep -oE '"(torch|numpy|ml_dtypes|transformers|peft)>=[0-9.]+' pyproject.toml | tr '">' ' =') pyarrow==24
NATIVE_SOURCES := CMakeLists.txt $(shell find csrc -type f)

.PHONY: test test-all run-tests lint demo bench run-benchmarks test-avx512 test-amx test-aarch64 test-sanitizers test-packages test-oldest gpu-check install

test: lint run-tests

test-all:
	$(MAKE) SELECT= test

run-tests: install
	$(PYTEST) -m "$(SELECT)"

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

demo: install
	$(BIN)/bitlean finetune sentence-transformers/all-MiniLM-L6-v2 examples/tickets_train.csv \
		--eval examples/tickets_eval.csv -o demo-model --overwrite
	$(BIN)/bitlean predict demo-model examples/tickets_new.txt --format csv
	$(BIN)/bitlean convert HuggingFaceTB/SmolLM2-135M-Instruct -o demo-chat.gguf --quant iq4_nl --distill-steps 0 --overwrite
	$(BIN)/bitlean chat demo-chat.gguf --prompt "Name three rivers." --max-new-tokens 60
	$(BIN)/python examples/serve_and_ask.py demo-model sentence-transformers/all-MiniLM-L6-v2 demo-chat.gguf

# The peers get an environment of their own: transformers imports torchao wherever it finds it.
bench:
	$(MAKE) VENV=.venv-bench EXTRAS=bench run-benchmarks

run-benchmarks: install
	$(BIN)/python -m benchmarks --write $(ARGS)

# Installs and builds nothing, so that it runs on a bare machine. TRITON_INTERPRET=1 rehearses it on a CPU.
gpu-check:
	@bash -o pipefail -c 'PYTHON="$(PYTHON)" tests/gpu_check.sh 2>&1 | tee gpu-report.md'

# For the x86 instruction sets that this CPU lacks. Needs SIMDe's headers (Debian: libsimde-dev).
test-avx512:
	$(call build_checks,emulated,$(SANITIZE),-DBITLEAN_EMULATE_AVX512=ON)
	build/emulated/check_kernels avx2 avxvnni avx512bw avx512 avx512bf16 amx

# The part of that which fits into CI's time.
test-amx:
	$(call build_checks,amx,$(SANITIZE),-DBITLEAN_EMULATE_AVX512=ON -DBITLEAN_SETS=avx512)
	build/amx/check_kernels avx512 amx

# Needs a cross-compiler and an emulator (Debian: g++-aarch64-linux-gnu, qemu-user).
test-aarch64:
	$(call build_checks,aarch64,-Werror,-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
		-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static)
	qemu-aarch64 -cpu max build/aarch64/check_kernels neon-base neon-dot neon
	qemu-aarch64 -cpu cortex-a53 build/aarch64/check_kernels

test-sanitizers:
	$(call build_checks,sanitized,$(SANITIZE))
	build/sanitized/check_kernels

# The ways git and no-compiler take what is committed.
test-packages: install
	tests/packages/check.sh $(BIN)/python $(WAYS)

test-oldest:
	$(MAKE) VENV=.venv-oldest TORCH="$(OLDEST)" SELECT= run-tests

# Takes a folder's name, compiler flags and CMake's.
define build_checks
	cmake -S . -B build/$(1) -DBITLEAN_NATIVE_TESTS=ON -DCMAKE_CXX_FLAGS_RELEASE="$(CHECK_FLAGS) $(2)" $(3)
	cmake --build build/$(1) --parallel 2 --target check_kernels
endef

install: $(VENV)/.installed

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(PIP_INSTALL) $(TORCH) scikit-build-core cmake ninja
	touch $@

# Without isolation, the build folder is reused and only changed sources are compiled: for this CPU's sets.
$(VENV)/.installed: $(VENV)/.tools pyproject.toml $(NATIVE_SOURCES)
	PATH="$(abspath $(BIN)):$$PATH" BITLEAN_SETS=host $(PIP_INSTALL) --no-build-isolation \
		--editable ".[$(EXTRAS)]" $(TORCH)
	touch $@
