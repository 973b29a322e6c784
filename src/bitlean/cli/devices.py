"""The --device of every command."""

from argparse import ArgumentParser, ArgumentTypeError

import torch

from bitlean.backends.gpu import checked_device


def add_device_argument(parser: ArgumentParser, default: str | None, described: str) -> None:
    parser.add_argument(
        "--device", type=_device, default=default, help=f"cpu, cuda or cuda:N ({described})"
    )


def _device(name: str) -> torch.device:
    try:
        if (device := checked_device(name)).type == "meta":
            raise ValueError("meta holds no values: name a device such as cpu or cuda")
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None
    return device
