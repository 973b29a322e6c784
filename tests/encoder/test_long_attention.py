"""On long texts, attention beside int8 weights multiplies in int8 too, unless it is causal."""

import pytest
import torch

from bitlean.encoder import Encoder
from tests.decoder.language_models import save_language_model
from tests.helpers import INSTRUCTION_SETS, relative_error, use_kernels
from tests.tiny_models import save_encoder

pytestmark = pytest.mark.parametrize("kernels", INSTRUCTION_SETS)
MASK = torch.arange(301) < torch.tensor([[301], [64], [173]])


def added_error(folder, kernels):
    """The error on long texts, over that on texts whose attention is not in int8."""
    long, short = torch.randint(4, 12, MASK.shape), torch.randint(4, 12, (8, 63))
    with use_kernels("reference"):
        exact = Encoder.from_pretrained(folder, None)
        expected = exact(long, MASK).last_hidden_state, exact(short).last_hidden_state
    with use_kernels(kernels):
        encoder = Encoder.from_pretrained(folder, "int8")
        found = encoder(long, MASK).last_hidden_state, encoder(short).last_hidden_state
        assert torch.equal(found[0][2, :173], encoder(long[2:, :173]).last_hidden_state[0])
    on_long, on_short = map(relative_error, found, expected)
    return on_long / on_short


def saved(folder, family, head_size, **settings):
    sizes = {"hidden_size": 2 * head_size, "num_attention_heads": 2, "max_position_embeddings": 400}
    return save_encoder(folder, model_type=family, **sizes, **settings)


@pytest.mark.parametrize(
    ("family", "head_size"), [("bert", 32), ("bert", 96), ("mpnet", 64), ("modernbert", 32)]
)
def test_it_adds_little_to_the_error_of_int8(tmp_path, family, head_size, kernels):
    saved(tmp_path, family, head_size)
    assert added_error(tmp_path, kernels) < 1.3


def test_a_query_may_see_no_key_of_a_tile(tmp_path, kernels):
    saved(tmp_path, "modernbert", 32, local_attention=300)
    assert added_error(tmp_path, kernels) < 1.3


def test_what_all_keys_share_takes_no_levels(tmp_path, kernels):
    model = saved(tmp_path, "bert", 32)
    with torch.no_grad():
        for layer in model.encoder.layer:
            attention = layer.attention.self
            attention.key.bias += 100 * torch.randn(64)
            attention.query.weight *= 4
    model.save_pretrained(tmp_path)
    assert added_error(tmp_path, kernels) < 1.3


def test_later_tokens_do_not_change_earlier_ones_in_a_causal_model(tmp_path, kernels):
    save_language_model(tmp_path, "qwen3", head_dim=32)
    ids = torch.randint(5, 290, (2, 100))
    ids[1, :32] = ids[0, :32]
    with use_kernels(kernels):
        first, second = Encoder.from_pretrained(tmp_path, "int8")(ids).last_hidden_state
    assert relative_error(first[:32], second[:32]) < 1e-5
