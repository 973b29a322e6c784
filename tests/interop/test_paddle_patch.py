import copy
import pickle

import ml_dtypes
import numpy as np
import pytest

from bitlean.interop import patch_paddle, to_numpy, to_paddle
from tests.interop.test_convert import LAYOUTS, LOW_PRECISION, assert_same_bits, patterns

paddle = pytest.importorskip("paddle", reason="Paddle is not installed")
each_type = pytest.mark.parametrize("name", LOW_PRECISION)


@pytest.fixture
def patched():
    with patch_paddle():
        yield


def surface():
    return [
        dict(vars(owner))
        for owner in (paddle.tensor.creation, paddle.Tensor, paddle.nn.Embedding, np)
    ]


def set_value(array, call):
    tensor = to_paddle(np.zeros(np.shape(array), array.dtype))
    call(tensor, array)
    return tensor


WAYS_IN = {
    "to_tensor": lambda array: paddle.to_tensor(array),
    "to_tensor(data=)": lambda array: paddle.to_tensor(data=array, place="cpu"),
    "to_tensor, named dtype": lambda array: paddle.to_tensor(array, array.dtype.name),
    "to_tensor, NumPy's dtype": lambda array: paddle.to_tensor(array, dtype=array.dtype.type),
    "to_tensor, Paddle's dtype": lambda a: paddle.to_tensor(a, getattr(paddle, a.dtype.name)),
    "Tensor": lambda array: paddle.Tensor(array),
    "Tensor(value=)": lambda array: paddle.Tensor(value=array, place=paddle.CPUPlace()),
    "set_value": lambda array: set_value(array, lambda t, a: t.set_value(a)),
    "set_value(value=)": lambda array: set_value(array, lambda t, a: t.set_value(value=a)),
    "set_value(tensor)": lambda a: set_value(a, lambda t, a: t.set_value(paddle.to_tensor(a))),
}


@each_type
@pytest.mark.parametrize("way", WAYS_IN)
def test_arrays_go_in_with_every_bit_and_are_copied(patched, way, name):
    for layout in LAYOUTS.values():
        array = layout(patterns(name))
        tensor = WAYS_IN[way](array)
        assert tensor.dtype == getattr(paddle, name)
        assert_same_bits(to_numpy(tensor), np.asarray(array))
        assert_same_bits(tensor.numpy(bfloat16=True), np.asarray(array))
        assert not np.shares_memory(to_numpy(tensor), array)


@each_type
def test_the_other_arguments_hold(patched, name):
    array = np.array([1.5, -2], getattr(np, name))
    assert paddle.to_tensor(array).stop_gradient
    assert not paddle.to_tensor(array, None, None, False).stop_gradient
    for target in ("float32", "float16", *LOW_PRECISION):
        tensor = paddle.to_tensor(array, dtype=target)
        assert (tensor.dtype, to_numpy(tensor).tolist()) == (getattr(paddle, target), [1.5, -2])
    tensor = paddle.Tensor(value=array, name="mine", stop_gradient=False, zero_copy=True)
    assert (tensor.name, tensor.stop_gradient) == ("mine", False)
    assert np.shares_memory(to_numpy(tensor), array)
    with pytest.raises(TypeError, match="plaec"):
        paddle.to_tensor(array, plaec="cpu")
    with pytest.raises(AssertionError, match="Shape not match"):
        tensor.set_value(array[:1])
    with pytest.raises(AssertionError, match="dtype not match"):
        paddle.zeros([2]).set_value(array)


@pytest.mark.parametrize("dtype", [np.float32, np.int64, ml_dtypes.bfloat16])
def test_every_cast_to_fp8_saturates(patched, dtype):
    for build in (paddle.to_tensor, paddle.tensor):
        assert build(np.array([500, 3], dtype), dtype="float8_e4m3fn").tolist() == [448, 3]


def test_fp8_comes_back_as_values_and_bfloat16_on_request(patched):
    assert paddle.to_tensor([1.5]).astype("float8_e4m3fn").numpy().tolist() == [1.5]
    half = paddle.to_tensor([1.5]).astype("bfloat16")
    assert half.numpy().tolist() == [0x3FC0]
    assert half.numpy(bfloat16=True).tolist() == [1.5]


@each_type
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 4)])
def test_numel(patched, name, shape):
    count = paddle.to_tensor(np.zeros(shape, getattr(np, name))).numel()
    assert (count.item(), count.dtype, count.shape) == (np.prod(shape), paddle.int64, [])


def test_an_embedding_shows_its_dtype(patched):
    table = paddle.nn.Embedding(4, 2)
    assert repr(table).endswith("dtype=float32)")
    table.to(dtype="bfloat16")
    assert repr(table).endswith("dtype=bfloat16)")


def test_other_input_behaves_as_before():
    def outcomes():
        tensors = [
            paddle.to_tensor(data=[1, 2], dtype="float64", stop_gradient=False),
            paddle.to_tensor(np.array([0x3FC0], np.uint16)),
            paddle.to_tensor(np.array([1.5], ml_dtypes.bfloat16), "float32"),
            paddle.to_tensor(2.5, "bfloat16"),
            paddle.Tensor(np.arange(3)),
            paddle.Tensor([1, 2]),
            paddle.Tensor(),
        ]
        return [(repr(tensor), repr(tensor.numpy()), int(tensor.numel())) for tensor in tensors]

    before = outcomes()
    with patch_paddle():
        assert outcomes() == before


def test_a_layer_still_trains_and_takes_arrays(patched):
    layer = paddle.nn.Linear(2, 1)
    before = layer.weight.numpy()
    layer(paddle.ones([1, 2])).sum().backward()
    paddle.optimizer.SGD(1.0, layer.parameters()).step()
    np.testing.assert_allclose(layer.weight.numpy(), before - 1, atol=1e-6)
    layer.to(dtype="bfloat16")
    layer.weight.set_value(np.full((2, 1), 1.5, np.bfloat16))
    assert to_numpy(layer.weight).tolist() == [[1.5], [1.5]]
    assert not layer.weight.stop_gradient


@pytest.mark.parametrize("name", [*LOW_PRECISION, "float32"])
def test_saving_loading_and_copying(patched, tmp_path, name):
    tensor, path = paddle.to_tensor(patterns(name)), str(tmp_path / "saved.pdparams")
    for saved, pick in (
        (tensor, lambda t: t),
        ({"w": tensor}, lambda d: d["w"]),
        ([tensor], list.pop),
    ):
        paddle.save(saved, path)
        assert_same_bits(to_numpy(pick(paddle.load(path))), patterns(name))
    assert_same_bits(to_numpy(copy.deepcopy(tensor)), patterns(name))
    assert_same_bits(to_numpy(pickle.loads(pickle.dumps(tensor))), patterns(name))


def test_is_idempotent_and_undone_without_a_trace():
    before = surface()
    assert not hasattr(np, "bfloat16")
    patch = patch_paddle()
    during = surface()
    with patch_paddle():
        assert surface() == during
    assert surface() == during != before
    assert [getattr(np, name) for name in LOW_PRECISION] == [
        getattr(ml_dtypes, name) for name in LOW_PRECISION
    ]
    patch.undo()
    patch.undo()
    assert surface() == before


def test_an_exception_leaves_the_block_unpatched():
    before = surface()
    with pytest.raises(KeyError), patch_paddle():
        raise KeyError
    assert surface() == before


def test_the_flag_turns_it_off(monkeypatch):
    monkeypatch.setenv("FLAGS_enable_paddlenlp_monkey_patch", "0")
    before = surface()
    with patch_paddle():
        assert surface() == before
