import numpy as np
import pytest
import torch

from bitlean.backends.transformer import POOLINGS
from bitlean.encoder import Encoder, QuantConfig
from bitlean.runtime.batching import Sequence
from tests.helpers import INSTRUCTION_SETS, SCHEMES, relative_error, use_kernels, use_threads
from tests.tiny_models import save_encoder, sentences

SHAPES = {
    "usual": {},
    "odd": {"hidden_size": 78, "num_attention_heads": 3, "intermediate_size": 131},
    "heads of 64": {"hidden_size": 128, "num_attention_heads": 2},
    "wide": {"hidden_size": 288, "num_attention_heads": 4, "intermediate_size": 544},
}


@pytest.fixture(scope="module", params=SHAPES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    return folder, save_encoder(folder, **SHAPES[request.param])


def padded_ids():
    lengths = torch.tensor([[1], [5], [16], [17], [41]])
    return torch.randint(4, 12, (5, 41)), torch.arange(41) < lengths, torch.randint(0, 2, (5, 41))


def test_float_matches_transformers(matrix_kernels, saved):
    folder, model = saved
    ids, mask, types = padded_ids()
    states = Encoder.from_pretrained(folder, None)(ids, mask, types).last_hidden_state
    torch.testing.assert_close(states[mask], model(ids, mask, types)[0][mask], atol=1e-4, rtol=0)
    assert not states[~mask].any()


@pytest.mark.parametrize("activation", ["gelu_new", "relu", "silu"])
def test_activations(matrix_kernels, tmp_path, activation):
    model, ids = save_encoder(tmp_path, hidden_act=activation), torch.randint(4, 12, (1, 9))
    states = Encoder.from_pretrained(tmp_path, None)(ids).last_hidden_state
    torch.testing.assert_close(states, model(ids)[0], atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "quant", [*SCHEMES, QuantConfig("FP8", exclude_modules=["mlp.proj"])], ids=str
)
def test_quantized_matches_the_reference(saved, quant):
    inputs = [tensor[:3] for tensor in padded_ids()]
    with use_kernels("reference"):
        expected = Encoder.from_pretrained(saved[0], quant)(*inputs).last_hidden_state
    for name in INSTRUCTION_SETS:
        with use_kernels(name):
            states = Encoder.from_pretrained(saved[0], quant)(*inputs).last_hidden_state
        # With int8 inputs, a last bit can move a code by one.
        assert relative_error(states, expected) < (0.03 if quant == "int8" else 2e-5), name


@pytest.mark.parametrize("unpooled", [0, 2])
@pytest.mark.parametrize("poolings", [POOLINGS, ("cls",)])
def test_poolings_match_the_reference(tmp_path, poolings, unpooled):
    save_encoder(tmp_path)
    sequences = [Sequence(list(range(4, 4 + length)), [0] * length) for length in (7, 1, 3)]
    results = []
    for name in ("reference", *INSTRUCTION_SETS):
        with use_kernels(name):
            network = Encoder.from_pretrained(tmp_path, None)._model
        results.append(network.run(next(network.batches(sequences)), poolings, unpooled))
        np.testing.assert_allclose(results[-1], results[0], atol=5e-5, err_msg=name)


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize("quant", ["int8", "nf4", None])
def test_batch_mates_and_threads_change_no_bit(tmp_path, name, quant):
    save_encoder(tmp_path, "ForSequenceClassification", num_hidden_layers=1)
    texts = sentences(90)  # enough for two threads to work apart
    with use_kernels(name):
        encoder = Encoder.from_pretrained(tmp_path, quant)
        in_small_batches = Encoder.from_pretrained(tmp_path, quant, token_budget=50)
    with use_threads(1):
        vectors = np.stack([encoder.embed(text) for text in texts[:9]])
        predictions = [encoder.classify(text) for text in texts[:9]]
    for threads, other, count in ((2, encoder, 90), (3, encoder, 9), (2, in_small_batches, 9)):
        with use_threads(threads):
            np.testing.assert_array_equal(other.embed(texts[:count][::-1])[::-1][:9], vectors)
            assert other.classify(texts[:count])[:9] == predictions
