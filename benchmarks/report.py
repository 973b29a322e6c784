"""What a suite found, and what it ran on."""

import os
import platform
import re
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

import torch

from benchmarks.pages import drawing, markdown_table
from bitlean.native.library import select_kernels

LIBRARIES = [
    "torch",
    "transformers",
    "peft",
    "bitsandbytes",
    "torchao",
    "onnxruntime",
    "openvino",
    "ctranslate2",
    "paddlepaddle",
    "triton",
]


def setup():
    cpuinfo = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(.+?)\s*: (.+)", cpuinfo.read_text() if cpuinfo.exists() else ""))
    hardware = fields.get("model name", platform.processor())
    if "cpu family" in fields:
        hardware += f" (family {fields['cpu family']}, model {fields['model']})"
    hardware += f", {torch.get_num_threads()} threads on {os.cpu_count()} processors"
    if torch.cuda.is_available():
        hardware += f", {torch.cuda.get_device_name()}"
    versions = [f"{n} {d.version}" for n in LIBRARIES for d in metadata.distributions(name=n)]
    theirs = torch.backends.cpu.get_cpu_capability()
    return {
        "Hardware": hardware,
        "Kernels": f"bitlean {select_kernels().name}, torch {theirs}",
        "Libraries": ", ".join(dict.fromkeys(versions)),
    }


class Report:
    def __init__(self):
        self.tables, self.headlines, self.plots = {}, {}, {}

    def show(self, title, header, rows):
        """Print a table that the docs do without."""
        print(f"\n### {title}\n\n{markdown_table(header, rows)}", flush=True)

    def table(self, title, header, rows):
        """Print it and keep it for the docs. Return its cells by the names of row and column."""
        self.show(title, header, rows := list(rows))
        self.tables[title] = markdown_table(header, rows)
        return {row[0]: dict(zip(header, row, strict=True)) for row in rows}

    def headline(self, job, ours, peer, speedup):
        """A row of the README's table of whole jobs."""
        self.headlines[job] = [ours, peer, f"{speedup:.2f}x"]

    @contextmanager
    def plot(self, name, columns=1):
        """Yield the axes to draw on."""
        with drawing(name, self.plots, (5 * columns, 3.6)) as figure:
            yield figure.subplots(1, columns)
