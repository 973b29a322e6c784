import numpy as np
import pytest
import torch
from torch.nn.attention import varlen

from bitlean.backends import gpu
from bitlean.cli.main import main
from bitlean.encoder import Encoder
from bitlean.engine.interface import POOLINGS
from bitlean.text.tokenizer import Sequence
from tests.backends.cases import padded_ids
from tests.backends.triton.devices import DEVICE, HAS_GPU
from tests.helpers import relative_error, use_kernels
from tests.tiny_models import save_encoder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_encoder(path := tmp_path_factory.mktemp("encoder"), num_hidden_layers=1)
    return path


@pytest.fixture(autouse=True)
def _packed_attention(monkeypatch):
    """torch has it only for CUDA."""

    def on_cpu(query, key, value, starts, key_starts, longest, longest_keys):
        lengths = starts.diff().tolist()
        assert (starts.dtype, max(lengths), query.stride(-1)) == (torch.int32, longest, 1)
        pieces = zip(
            *(t.transpose(0, 1).split(lengths, 1) for t in (query, key, value)), strict=True
        )
        attend = torch.nn.functional.scaled_dot_product_attention
        return torch.cat([attend(*piece) for piece in pieces], 1).transpose(0, 1)

    if not HAS_GPU:
        monkeypatch.setattr(varlen, "varlen_attn", on_cpu)


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    ("quant", "dtype", "limit"),
    [
        (None, torch.float32, 1e-5),
        (None, torch.float16, 0.004),
        (None, torch.bfloat16, 0.03),
        ("int8", torch.float16, 0.03),
        ("fp8", torch.bfloat16, 0.07),
        ("nf4", torch.float16, 0.004),
    ],
    ids=str,
)
def test_it_matches_the_reference(folder, quant, dtype, limit):
    inputs = padded_ids()
    with use_kernels("reference"):
        expected = Encoder.from_pretrained(folder, quant)(*inputs).last_hidden_state
    states = Encoder.from_pretrained(folder, quant, device=DEVICE, dtype=dtype)(
        *inputs
    ).last_hidden_state
    assert relative_error(states, expected) < limit
    assert not gpu._failures


@pytest.mark.parametrize("unpooled", [0, 2])
def test_poolings_match_the_reference(folder, unpooled):
    sequences = [Sequence(list(range(4, 4 + length)), [0] * length) for length in (7, 1, 3)]
    ours = Encoder.from_pretrained(folder, None, device=DEVICE, dtype=torch.float32)._model
    with use_kernels("reference"):
        theirs = Encoder.from_pretrained(folder, None)._model
    results = [n.run(next(n.batches(sequences)), POOLINGS, unpooled) for n in (ours, theirs)]
    np.testing.assert_allclose(*results, atol=5e-5)


def test_embed_takes_a_device(folder, tmp_path):
    (texts := tmp_path / "texts.txt").write_text("the film was great\nawful")
    assert (
        main(
            [
                "embed",
                str(folder),
                str(texts),
                "-o",
                str(tmp_path / "out.npy"),
                "--device",
                str(DEVICE),
            ]
        )
        == 0
    )
    with use_kernels("reference"):
        expected = Encoder.from_pretrained(folder).embed(texts.read_text().splitlines())
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=0.1)


@pytest.mark.exhaustive
def test_info_reports_each_check(capsys):
    assert main(["info"]) == 0
    assert capsys.readouterr().out.count(": checked\n") == len(gpu.FAMILIES)


@pytest.mark.parametrize(
    "command", ["finetune a b -o c", "embed a b -o c", "predict a b", "convert a -o b", "info"]
)
def test_every_command_refuses_a_device_that_is_not_there(command, capsys):
    with pytest.raises(SystemExit):
        main([*command.split(), "--device", "cuda:99"])
    assert "there is no cuda:99" in capsys.readouterr().err
