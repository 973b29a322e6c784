#!/usr/bin/env bash
# `make gpu-check`: the GPU's tests and benchmarks, as Markdown, within 10 minutes.
set -u
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1 BITLEAN_CACHE=off

info=(info --device cuda)
if [ "${TRITON_INTERPRET:-}" = 1 ]; then
  info=(info)
else
  "$PYTHON" -c "import sys, torch; torch.cuda.is_available() or sys.exit('torch finds no CUDA device')" || exit
fi

# Most of the time goes into compiling kernels, which one process does one at a time.
cases=(-m "not exhaustive")
if "$PYTHON" -c "import xdist" 2>/dev/null; then
  cases=(--numprocesses auto --maxprocesses 8)
fi

status=0
echo "~~~"
"$PYTHON" -m bitlean "${info[@]}" || status=$?
timeout -s INT -k 15 320 "$PYTHON" -m pytest -q --tb=short "${cases[@]}" \
  tests/backends/triton --ignore tests/backends/triton/test_compilation.py || status=$?
echo "~~~"
timeout 240 "$PYTHON" -u -m benchmarks gpu_speed || status=$?
exit $status
