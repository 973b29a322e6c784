"""From 64 tokens on, attention beside int8 weights multiplies in 16-bit integers."""

import pytest
import torch

from bitlean.encoder import Encoder
from tests.helpers import INSTRUCTION_SETS, relative_error, use_kernels
from tests.tiny_models import save_encoder


@pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
@pytest.mark.parametrize("family", ["bert", "mpnet", "modernbert"])
def test_it_adds_nothing_to_the_error_of_int8(tmp_path, family, kernels):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "max_position_embeddings": 400}
    save_encoder(tmp_path, model_type=family, **sizes)
    ids, mask = (
        torch.randint(4, 12, (3, 301)),
        torch.arange(301) < torch.tensor([[301], [64], [77]]),
    )
    short = torch.randint(4, 12, (8, 63))
    with use_kernels("reference"):
        exact = Encoder.from_pretrained(tmp_path, None)
        expected, expected_short = (
            exact(ids, mask).last_hidden_state,
            exact(short).last_hidden_state,
        )
    with use_kernels(kernels):
        encoder = Encoder.from_pretrained(tmp_path, "int8")
        found, alone = encoder(ids, mask).last_hidden_state, encoder(ids[2:, :77]).last_hidden_state
        usual = relative_error(encoder(short).last_hidden_state, expected_short)
    assert relative_error(found, expected) < 1.05 * usual
    assert torch.equal(found[2, :77], alone[0])
