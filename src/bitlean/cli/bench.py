"""`bitlean bench`: a model's speed on this machine, beside plain PyTorch."""

from argparse import ArgumentParser, Namespace

import torch

from bitlean.cli.allocator import keep_freed_memory
from bitlean.cli.engine_options import add_quant_argument, quant_of
from bitlean.cli.messages import refusing
from bitlean.errors import UserError, require_hf_extra
from bitlean.native.library import select_kernels

_JOBS = ("embedding", "generation", "training")
_TURNS = 10  # that a job is sized for


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a hub name or a GGUF file")
    add(
        "--job",
        choices=_JOBS,
        type=str.lower,
        action="append",
        help="repeatable (training, and generation or embedding)",
    )
    add_quant_argument(parser)
    add("--seconds", metavar="N", type=float, default=20, help="to time each job for (20)")


def _run(arguments: Namespace) -> None:
    require_hf_extra("bench", "transformers", "peft", "psutil")
    from bitlean.measuring.jobs import OURS, Subject
    from bitlean.measuring.machine import limits
    from bitlean.training.pretrained import quiet_libraries

    if not 0 < arguments.seconds <= 3600:
        raise UserError("--seconds must be above 0, and at most 3600")
    if arguments.quant and {*(arguments.job or _JOBS)} == {"training"}:
        raise UserError("--quant is for embedding and generation: leave it out")
    keep_freed_memory()
    with refusing(), quiet_libraries():
        peaks, size = limits(), min(arguments.seconds, 20) / _TURNS
        subject = Subject(arguments.model, peaks, size, **quant_of(arguments))
        jobs = arguments.job or ["generation" if subject.generates else "embedding", "training"]
        if "generation" in jobs and not subject.generates:
            raise UserError(f"{arguments.model} does not generate: choose another --job")
        print(
            f"{select_kernels().name} kernels on {torch.get_num_threads()} threads. The int8 peak "
            f"is {peaks.int8_products / 1e9:,.0f} GMAC/s, and memory reads at "
            f"{peaks.memory_bytes / 1e9:.1f} GB/s.",
            flush=True,
        )
        for name in dict.fromkeys(jobs):
            job = getattr(subject, name)()
            print(f"\n{name.capitalize()}: {job.description}", flush=True)
            rates = job.tokens_per_second(arguments.seconds)
            share = f"{job.least_seconds * rates[OURS] / job.tokens:.0%} of {job.limit}"
            for who, rate in rates.items():
                beside = share if who == OURS else f"bitlean is {rates[OURS] / rate:.1f}x as fast"
                print(f"  {who:<13}{rate:>9,.{int(rate < 100)}f} tokens/s   {beside}")
            if job.remark:
                print(f"  {job.remark}")
            del job  # before the next one loads
