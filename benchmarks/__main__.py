"""Runs the benchmarks beside the peers, and prints their tables as Markdown."""

import argparse
import importlib
import logging
import os
from pathlib import Path

SUITES = (
    "optimizer_speed",
    "optimizer_accuracy",
    "training_speed",
    "training_memory",
    "finetune",
    "qlora",
    "from_scratch",
    "layer_speed",
    "language_model",
    "encoder_speed",
    "encoder_accuracy",
    "encoder_memory",
    "gpu_speed",
    "exchange",
    "tensorlist",
)

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"{', '.join(SUITES)} (all)")
parser.add_argument("--avx2", action="store_true", help="hold all but ONNX Runtime to AVX2")
parser.add_argument("--data", type=Path, help="a folder with the data sets of docs/benchmarks.md")
parser.add_argument("--seeds", type=int, default=3, help="fine-tunes per optimizer (3)")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(SUITES):
    parser.error(f"no suite is called {unknown.pop()}")

# These are read when torch and the peers are imported.
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", USE_HUB_KERNELS="0")
os.environ.update(CI="true", NNCF_CI="true")  # OpenVINO's and NNCF's switch for their telemetry
if arguments.avx2:
    os.environ.update(BITLEAN_ISA="avx2", ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2")
    os.environ.update(CT2_FORCE_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2")
# It logs a cast in every call, which would be timed.
logging.getLogger("bitsandbytes").setLevel(logging.ERROR)

importlib.import_module("benchmarks.report").print_machine()
for suite in arguments.suites or SUITES:
    if suite.startswith(("encoder", "finetune", "qlora", "from_scratch")) and not arguments.data:
        print(f"\n{suite} needs --data.")
        continue
    importlib.import_module(f"benchmarks.{suite}").run(arguments)
