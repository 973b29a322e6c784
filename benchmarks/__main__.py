"""Runs the benchmarks beside the peers, and prints their tables as Markdown."""

import argparse
import importlib
import logging
import multiprocessing
import os
import sys
from pathlib import Path

from benchmarks import pages

SUITES = (
    "optimizer_speed",
    "optimizer_accuracy",
    "further_optimizers",
    "training_speed",
    "training_memory",
    "finetune",
    "finetune_defaults",
    "finetune_grid",
    "finetune_tasks",
    "facts",
    "reading",
    "qlora",
    "qlora_memory",
    "from_scratch",
    "layer_speed",
    "generation",
    "perplexity",
    "startup",
    "decoder_speed",
    "decoder_depth",
    "decoder_accuracy",
    "family_speed",
    "family_agreement",
    "family_accuracy",
    "family_calibration",
    "family_training",
    "speculation",
    "programs",
    "clients",
    "encoder_speed",
    "encoder_families",
    "encoder_long",
    "encoder_accuracy",
    "encoder_memory",
    "server_speed",
    "server_soak",
    "gpu_speed",
    "exchange",
    "tensorlist",
)
README_SUITES = ("finetune", "training_speed", "encoder_speed", "server_speed", "decoder_speed")
NEED_DATA = (
    "training_speed",
    "finetune",
    "reading",
    "qlora",
    "from_scratch",
    "perplexity",
    "encoder",
    "server",
    "decoder_accuracy",
    "family_a",
    "family_calibration",
    "family_training",
)
NEED_LLAMA_CPP = ("decoder", "startup", "family_speed", "family_agreement", "family_calibration")


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    help = f"readme, for the README's table; or {', '.join(SUITES)} (all)"
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=help)
    parser.add_argument("--avx2", action="store_true", help="hold all but ONNX Runtime to AVX2")
    parser.add_argument(
        "--data", type=Path, help="a folder with the data sets of docs/benchmarks.md"
    )
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its programs")
    parser.add_argument("--llama-cpp-source", type=Path, help="the folder of its converter")
    help = "of the newer families' models, those whose names start so"
    parser.add_argument("--only", nargs="+", metavar="MODEL", help=help)
    parser.add_argument("--seeds", type=int, help="fine-tunes per optimizer (3; for readme, 1)")
    parser.add_argument("--write", action="store_true", help="put the results into the docs")
    arguments = parser.parse_args()
    is_readme = arguments.suites == ["readme"]
    arguments.seeds = arguments.seeds or (1 if is_readme else 3)
    if is_readme:
        arguments.suites = README_SUITES
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"no suite is called {unknown.pop()}")
    return arguments


def run_suite(suite, arguments):
    from benchmarks.report import Report, setup

    # It logs a cast in every call, which would be timed.
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    print(f"\n## {suite}\n\n{'; '.join((machine := setup()).values())}", flush=True)
    importlib.import_module(f"benchmarks.{suite}").run(report := Report(), arguments)
    if arguments.write and report.tables:
        pages.write(suite, machine, report)


def main():
    arguments = parse_arguments()
    # These are read when torch and the peers are imported.
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", USE_HUB_KERNELS="0")
    sys.modules["kernels"] = None  # bitsandbytes would fetch one from the hub all the same
    os.environ.setdefault("BITLEAN_CACHE", str(pages.ROOT / "build" / "cache"))
    os.environ.update(CI="true", NNCF_CI="true")  # OpenVINO's and NNCF's switch for their telemetry
    if arguments.avx2:
        os.environ.update(BITLEAN_ISA="avx2", ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2")
        os.environ.update(CT2_FORCE_CPU_ISA="AVX2", MKL_ENABLE_INSTRUCTIONS="AVX2")
    failed = []
    for suite in arguments.suites or SUITES:
        if suite.startswith(NEED_DATA) and not arguments.data:
            print(f"\n{suite} needs --data.", flush=True)
            continue
        if suite.startswith(NEED_LLAMA_CPP) and not arguments.llama_cpp:
            print(f"\n{suite} needs --llama-cpp.", flush=True)
            continue
        if suite == "family_agreement" and not arguments.llama_cpp_source:
            print(f"\n{suite} needs --llama-cpp-source.", flush=True)
            continue
        # Peers change thread counts and leave threads behind, so each suite starts afresh.
        process = multiprocessing.get_context("fork").Process(
            target=run_suite, args=(suite, arguments)
        )
        process.start()
        process.join()
        if process.exitcode:
            failed.append(suite)
    if failed:
        raise SystemExit(f"These suites failed: {', '.join(failed)}")


main()
