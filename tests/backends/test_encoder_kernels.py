import numpy as np
import pytest
import torch

from bitlean.backends.arrays import to_matrix, to_quantized
from bitlean.checkpoints.rounding import quantized
from bitlean.encoder import Encoder, QuantConfig
from bitlean.engine.choice import DenseLayer
from bitlean.engine.interface import POOLINGS
from bitlean.native import abi
from bitlean.numerics.int8_codes import round_inputs, round_rows
from bitlean.ops.linear import backward_now, linear_now
from bitlean.text.tokenizer import Sequence
from tests.backends.cases import padded_ids
from tests.helpers import (
    INSTRUCTION_SETS,
    ROUND_INPUTS,
    SCHEMES,
    relative_error,
    use_kernels,
    use_threads,
)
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


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "quant", [*SCHEMES, QuantConfig("FP8", exclude_modules=["mlp.proj"])], ids=str
)
def test_quantized_matches_the_reference(saved, quant):
    inputs = [tensor[:3] for tensor in padded_ids()]
    with use_kernels("reference"):
        expected, exact = (
            Encoder.from_pretrained(saved[0], q)(*inputs).last_hidden_state for q in (quant, None)
        )
    for name in INSTRUCTION_SETS:
        with use_kernels(name):
            states = Encoder.from_pretrained(saved[0], quant)(*inputs).last_hidden_state
        if quant in ROUND_INPUTS:  # a last bit can move a code, and the blocks magnify that
            assert relative_error(states, exact) < 1.25 * relative_error(expected, exact), name
        else:
            assert relative_error(states, expected) < 2e-5, name


def rounded(weight, scheme):
    return to_matrix(quantized(weight.numpy(), scheme))


def signed_matrix(rows, columns):
    return rounded(torch.randn(rows, columns) / columns**0.5, "int8")


@pytest.mark.parametrize("name", INSTRUCTION_SETS)
@pytest.mark.parametrize(("rows", "columns"), [(64, 20), (192, 576), (128, 1100), (70, 384)])
def test_packed_int8_is_the_exact_product_of_its_codes(name, rows, columns):
    matrix, bias, input = signed_matrix(rows, columns), torch.randn(rows), torch.rand(13, columns)
    format, parts = matrix.format, matrix.parts
    input[3], input[5, 0] = 0, torch.nan
    stored = format.as_stored(parts, input)
    scales_rows = name not in ("avx2", "avx512bw") and rows % 64 == 0
    change = (round_rows(stored) if scales_rows else round_inputs(stored, format.run_norm)) - stored
    expected = input @ matrix.decode(torch.float32).T + bias
    expected += change @ format.decode_stored(parts, torch.arange(rows)).T
    with use_kernels(name):
        output = torch.from_numpy(DenseLayer(to_quantized(matrix), bias.numpy())(input.numpy()))
    assert output[5].isnan().all()
    assert torch.equal(output[3], bias)
    # All but a row in which a last bit has moved a code.
    assert (output - expected).abs().amax(1).nan_to_num(0).sort().values[-2] < 1e-5


def test_signs_keep_a_mean_from_setting_the_scale(matrix_kernels):
    matrix, input = signed_matrix(64, 384), torch.rand(32, 384)
    output = linear_now(input, matrix)
    assert relative_error(output, input @ matrix.decode(torch.float32).T) < 0.008
    grad = torch.randn(5, 64)
    assert relative_error(backward_now(grad, matrix), grad @ matrix.decode(torch.float32)) < 1e-5
    on_reference = matrix.format.quantize(weight := torch.randn(64, 384))
    assert all(
        torch.equal(part, on_reference[name])
        for name, part in rounded(weight, "int8").parts.items()
    )


@pytest.mark.skipif(not INSTRUCTION_SETS, reason="needs the native kernels")
def test_an_unknown_format_fails(monkeypatch):
    matrix = rounded(torch.randn(8, 64), "nf4")
    monkeypatch.setitem(abi.KINDS, "nf4", 40)
    for product, width in ((linear_now, 64), (backward_now, 8)):
        for rounds in (False, True):
            with pytest.raises(NotImplementedError, match="no kernel"):
                product(torch.randn(50, width), matrix._replace(int8_matmuls=rounds))


@pytest.mark.parametrize("unpooled", [0, 2])
@pytest.mark.parametrize("poolings", [POOLINGS, ("cls",)])
def test_poolings_match_the_reference(tmp_path, poolings, unpooled):
    save_encoder(tmp_path)
    sequences = [Sequence(list(range(4, 4 + length)), [0] * length) for length in (7, 1, 3)]
    results = []
    for name in ("reference", *INSTRUCTION_SETS):
        with use_kernels(name):
            model = Encoder.from_pretrained(tmp_path, None)._model
        results.append(model.run(next(model.batches(sequences)), poolings, unpooled))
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
