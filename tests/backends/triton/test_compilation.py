"""The kernels compile for real devices. As a program, this file makes the backend's own calls
through Triton's own launcher, with a driver that names a device and runs nothing."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bitlean import optim
from bitlean.backends import gpu
from tests.backends.cases import OPTIONS, operands, products
from tests.helpers import DTYPES, SCHEMES, VARIANTS, make, parameter, train

compiled = {}


def pretend_device(capability):
    import triton
    from triton.backends.compiler import GPUTarget

    class Driver:
        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

        def get_current_target(self):
            return GPUTarget("cuda", capability, 32)

    run = triton.JITFunction.run

    def only_compile(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= 99 * 1024, kernel.name  # what the smallest devices have
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(Driver())
    triton.JITFunction.run = only_compile
    gpu.wants_triton, gpu._works = lambda _: True, lambda *_: True
    os.environ["BITLEAN_BACKEND"] = "reference"  # so that no CPU kernel takes a job first


def newly_compiled(work):
    before = set(compiled)
    work()
    return [kernel for key, kernel in compiled.items() if key not in before]


def compile_optimizers(turn):
    (kernel,) = newly_compiled(lambda: train(optim.AdamW8bit([parameter(64, 256)]), 1))
    assert "ld.global.v4" in kernel.asm["ptx"]
    assert not any(inexact in kernel.asm["ptx"] for inexact in ("fma.rn.f32", ".ftz", ".approx"))
    params = [parameter(4096), parameter(17, 512), parameter(1, 8192)]
    assert not newly_compiled(
        lambda: train(optim.AdamW8bit(params, 0.5, (0.5, 0.75), weight_decay=0), 2)
    )

    # The two devices share out the rules, and take turns with the options and dtypes.
    train(optim.AdamW4bit([parameter(65, 65, dtype=DTYPES[1 + turn])]), 1)
    for index, variant in list(enumerate(VARIANTS))[turn::2]:
        options = list(OPTIONS.values())[index % len(OPTIONS)]
        train(make(variant, [parameter(64, 256, dtype=DTYPES[index % 3])], **options), 1)


def few_rows_operands():
    input, _, _, matrix, _ = operands(1, 2048, 64, "nf4", torch.bfloat16)
    return input, matrix, None


def compile_layers(turn):
    from bitlean.backends.triton import linear
    from bitlean.backends.triton.products import multiply
    from bitlean.backends.triton.rounding import rounded

    linear.has_fp8 = lambda _: bool(turn)
    for index, scheme in enumerate(SCHEMES):
        input, _, _, matrix, bias = operands(
            80, 288 + (scheme == "fp4"), 64, scheme, DTYPES[(index + turn) % 3]
        )
        for rows in (1, 8, 32, 80):
            linear.linear(input[:rows], matrix, bias)
    (kernel,) = newly_compiled(lambda: linear.linear(*few_rows_operands()))
    # Weights go from their codes to the tensor cores in registers, not through shared memory.
    assert not re.search(r"local_alloc %\S+ : \(tensor<\d+x16x64xbf16", kernel.asm["ttgir"])
    input, weight, grad, matrix, _ = operands(128, 256, 128, "nf4", DTYPES[1 + turn])
    kernels = newly_compiled(lambda: products(input, weight, grad, matrix))
    instruction = "wgmma.mma_async" if turn else "mma.sync"
    assert any(kernel.name == "multiply" and instruction in kernel.asm["ptx"] for kernel in kernels)
    for longest in (torch.ones(2, 8192), torch.ones(2, 16384).bfloat16()):  # to be read only once
        rounded(longest, 128, torch.arange(8).int())
    multiply(rounded(input, 128), rounded(weight, 128), input.dtype, None, None, sums_by_torch=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles(capability):
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[3]), *sys.path])
    }
    for name in ("TRITON_INTERPRET", "BITLEAN_BACKEND"):
        environment.pop(name, None)
    done = subprocess.run(
        [sys.executable, __file__, str(capability)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    names = {
        "step_jobs",
        "add_up_sums",
        "round_rows",
        "decode_rows",
        "multiply_few_rows",
        "multiply",
    }
    assert set(done.stdout.split()) == names


if __name__ == "__main__":
    pretend_device(capability := int(sys.argv[1]))
    with torch.no_grad():
        compile_optimizers(turn := int(capability >= 90))
        compile_layers(turn)
    print(*{kernel.name for kernel in compiled.values()})
