"""`bitlean embed`: a vector for each text of a file."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from bitlean.cli.inputs import add_input_arguments, encoder_for, open_inputs, read_inputs
from bitlean.cli.messages import note
from bitlean.cli.output_file import check_extension, check_output, new_file


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(run=_run, text_pair_column=None, keep_column=[])
    add_input_arguments(parser)
    parser.add_argument(
        "-o", "--output", metavar="NPY", type=Path, required=True, help="the NumPy file to write"
    )
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument("--prompt", metavar="TEXT", help="put this before each text")
    prompts.add_argument("--prompt-name", metavar="NAME", help="or the model's prompt of this name")


def _run(arguments: Namespace) -> None:
    check_output(arguments.output, arguments.file, arguments.overwrite)
    check_extension(arguments.output, (".npy",))
    with (
        open_inputs(arguments) as source,
        encoder_for(arguments) as encoder,
        new_file(arguments.output) as file,
    ):
        embed = partial(encoder.embed, prompt=arguments.prompt, prompt_name=arguments.prompt_name)
        count, width = embed([]).shape
        _write_header(file, count, width)
        for batch in read_inputs(arguments, source, pairs=False):
            file.write(embed([input.texts[0] for input in batch]).astype("<f4").tobytes())
            count += len(batch)
        file.seek(0)
        _write_header(file, count, width)
    note(f"{arguments.output}: {count:,} vectors of {width}")


def _write_header(file: BinaryIO, count: int, width: int) -> None:
    """NumPy pads it so that the count can grow in place."""
    header = {"descr": "<f4", "fortran_order": False, "shape": (count, width)}
    np.lib.format.write_array_header_1_0(file, header)
