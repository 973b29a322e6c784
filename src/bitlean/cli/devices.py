"""The --device of every command."""

from argparse import ArgumentParser, ArgumentTypeError

from bitlean.errors import MissingExtra
from bitlean.torch_edge import torch_side


def add_device_argument(parser: ArgumentParser, default: str | None, described: str) -> None:
    parser.add_argument(
        "--device", type=_device, default=default, help=f"cpu, cuda or cuda:N ({described})"
    )


def _device(name: str) -> str:
    if name == "cpu":
        return name
    try:
        device: str = torch_side(f"the device {name}").device_name(name, has_ranks=False)
    except (ValueError, MissingExtra) as error:
        raise ArgumentTypeError(str(error)) from None
    if device == "meta":
        raise ArgumentTypeError("meta holds no values: name a device such as cpu or cuda")
    return device
