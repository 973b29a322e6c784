"""The peak memory of `bitlean embed` as its input grows, and the time that loading takes."""

import statistics
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

from benchmarks import data
from bitlean.encoder import Encoder

MODELS = ("sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-uncased")
# Linux's own mark, since ru_maxrss starts from the parent's size.
MEASURED = """
import sys
from bitlean.cli.main import main
assert main(sys.argv[1:]) == 0
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def peak_megabytes(model, lines, work):
    (work / "in.txt").write_text("\n".join(lines), encoding="utf-8")
    arguments = ["embed", model, work / "in.txt", "-o", work / "out.npy", "--overwrite"]
    result = subprocess.run(
        [sys.executable, "-c", MEASURED, *arguments], check=True, capture_output=True
    )
    return int(result.stdout) * 1024 / 1e6


def run(report, arguments):
    with tempfile.TemporaryDirectory() as name:
        work, rows = Path(name), []
        for index, model in enumerate(MODELS):
            Encoder.from_pretrained(model).save_pretrained(saved := work / str(index))
            loads = [
                timeit.repeat(partial(Encoder.from_pretrained, s), number=1, repeat=5)
                for s in (model, saved)
            ]
            size = (saved / "encoder.safetensors").stat().st_size
            rows.append(
                [model, *(f"{statistics.median(t):.2f} s" for t in loads), f"{size / 1e6:.0f} MB"]
            )
        report.show("Loading in int8", ["Model", "From float", "As saved", "Saved size"], rows)

        lines = data.sst2(arguments.data, "train")[0][:4000]
        rows = (
            [f"{len(lines) * n:,}", f"{peak_megabytes(work / '0', lines * n, work):.0f} MB"]
            for n in (1, 10)
        )
        report.show("bitlean embed with MiniLM", ["Lines", "Peak resident memory"], rows)
