"""The peak resident memory of a QLoRA step on 2,048 tokens, each contender in its own process."""

import subprocess
import sys

from benchmarks import qlora

# Linux's own mark, since ru_maxrss starts from the parent's size.
MEASURED = """
import sys
sys.modules["kernels"] = None
import bitsandbytes, torch, transformers.models.llama.modeling_llama
from benchmarks import qlora
def kilobytes(name):
    return int(open("/proc/self/status").read().split(name)[1].split()[0])
imports = kilobytes("VmRSS:")
qlora.step(*qlora.CONTENDERS[sys.argv[1]](), torch.randint(1000, 20000, (1, 2048)))
print(kilobytes("VmHWM:") - imports)
"""


def peak_megabytes(name):
    result = subprocess.run([sys.executable, "-c", MEASURED, name], check=True, capture_output=True)
    return int(result.stdout) * 1024 / 1e6


def run(report, arguments):
    peaks = {name: peak_megabytes(name) for name in qlora.CONTENDERS}
    rows = ([n, f"{peak:,.0f} MB", f"{peak / peaks['bitlean']:.2f}x"] for n, peak in peaks.items())
    report.table(
        "SmolLM2-135M, the peak of a QLoRA step", ["", "Above the imports", "Over bitlean"], rows
    )
