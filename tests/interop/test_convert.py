import collections
import gc
import itertools
import runpy
import sys
import types
from importlib.util import find_spec
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest
import torch

from bitlean import TensorList
from bitlean.interop import to_numpy, to_paddle, to_torch

needs_paddle = pytest.mark.skipif(not find_spec("paddle"), reason="Paddle is not installed")
LOW_PRECISION = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]
ORDINARY = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
ORDINARY += ["complex64", "complex128"]


def routes(length):
    return [
        pytest.param(
            route,
            id="-".join(convert.__name__[3:] for convert in route),
            marks=[needs_paddle] * (to_paddle in route),
        )
        for route in itertools.product([to_numpy, to_torch, to_paddle], repeat=length)
    ]


def along(route, value, **options):
    for convert in route:
        value = convert(value, **options)
    return value


def patterns(name):
    """Every bit pattern of a type of up to 16 bits, and random ones of the others."""
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    if name == "bool":
        return np.arange(256).reshape(16, -1) % 3 == 0
    if dtype.itemsize > 2:
        return np.random.default_rng(0).integers(256, size=(16, 256), dtype=np.uint8).view(dtype)
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype).reshape(16, -1)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(array):
    return np.frombuffer(bytearray(b"\0" + array.tobytes()), array.dtype, offset=1)


LAYOUTS = {
    "dense": lambda array: array,
    "0-d": lambda array: array[3, 5, ...],
    "scalar": lambda array: array[3, 5],
    "empty": lambda array: array[:, :0],
    "transposed": lambda array: array.T,
    "sliced": lambda array: array[1::2, 3::4],
    "reversed": lambda array: array[::-1],
    "read-only": read_only,
    "broadcast": lambda array: np.broadcast_to(array[0], (3, array.shape[1])),
    "unaligned": unaligned,
}


@pytest.mark.parametrize("route", routes(2))
@pytest.mark.parametrize("name", LOW_PRECISION + ORDINARY)
def test_every_bit_survives(name, route):
    for layout, copy in itertools.product(LAYOUTS.values(), (None, True)):
        array = layout(patterns(name))
        assert_same_bits(to_numpy(along(route, array, copy=copy)), np.asarray(array))


@pytest.mark.parametrize("name", LOW_PRECISION)
def test_the_bits_mean_the_same_values_in_torch(name):
    array = patterns(name)
    tensor = to_torch(array)
    assert tensor.dtype is getattr(torch, name)
    np.testing.assert_array_equal(tensor.float().numpy(), array.astype(np.float32))


@needs_paddle
@pytest.mark.parametrize("name", LOW_PRECISION)
def test_paddles_own_tensors_give_values_not_bit_patterns(name):
    import paddle

    tensor = paddle.to_tensor([[1.5, -2.0], [0.25, 3.0]]).astype(name)
    assert to_numpy(tensor).tolist() == [[1.5, -2.0], [0.25, 3.0]]
    assert to_torch(tensor[::-1, 1:]).float().tolist() == [[3.0], [-2.0]]
    assert to_paddle(to_numpy(tensor)).dtype == tensor.dtype
    assert to_paddle(to_numpy(tensor).T).astype("float32").tolist() == [[1.5, 0.25], [-2.0, 3.0]]


@pytest.mark.parametrize("route", routes(2))
@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "float32"])
@pytest.mark.parametrize("layout", ["dense", "0-d", "transposed", "sliced"])
def test_copy_decides_whether_memory_is_shared(layout, name, route):
    array = LAYOUTS[layout](patterns(name))
    source = route[0](array)
    for copy in (None, False, True):
        assert np.shares_memory(to_numpy(route[1](source, copy=copy)), array) == (not copy)


@pytest.mark.parametrize("route", routes(2))
def test_sharing_a_gigabyte_allocates_nothing(route):
    along(route, np.ones(1))  # imports
    untouched = np.empty(2**29, ml_dtypes.bfloat16)
    before = psutil.Process().memory_info().rss
    converted = along(route, untouched)
    assert psutil.Process().memory_info().rss - before < 2**22
    assert to_numpy(converted).ctypes.data == untouched.ctypes.data


@pytest.mark.parametrize("route", routes(2))
def test_a_view_keeps_its_memory_alive(route):
    value = along(route, np.full(1 << 20, 1.5, ml_dtypes.bfloat16))
    gc.collect()
    np.zeros(1 << 20, np.int16).fill(7)
    assert (to_numpy(value) == 1.5).all()


@pytest.mark.parametrize("convert", [to_numpy, pytest.param(to_paddle, marks=needs_paddle)])
def test_shared_memory_cannot_be_resized_away(convert):
    shared = convert(tensor := torch.ones(1000, dtype=torch.bfloat16))
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    assert (to_numpy(shared) == 1).all()


@pytest.mark.parametrize("convert", [to_torch, pytest.param(to_paddle, marks=needs_paddle)])
@pytest.mark.parametrize(
    ("layout", "reason"),
    [("read-only", "read-only"), ("reversed", "negative stride"), ("unaligned", "not aligned")],
)
def test_what_cannot_be_shared_is_copied_or_refused(convert, layout, reason):
    array = LAYOUTS[layout](patterns("bfloat16"))
    assert not np.shares_memory(to_numpy(convert(array)), array)
    with pytest.raises(ValueError, match=reason):
        convert(array, copy=False)


def test_the_other_byte_order_gives_the_same_values():
    assert to_torch(np.array([1.5, 2], ">f4")).tolist() == [1.5, 2]


def test_lazy_views_and_gradients():
    values = torch.tensor([1 + 2j], requires_grad=True)
    assert to_numpy(values.conj()).tolist() == [1 - 2j]
    assert to_numpy(values.conj().imag).tolist() == [-2]
    assert to_torch(values) is values
    assert to_torch(values, copy=True).requires_grad


@needs_paddle
@pytest.mark.parametrize("array", [np.ones(4)[None], np.ones((3, 0)), torch.ones(1, 4).t()])
def test_what_is_contiguous_here_is_so_in_paddle(array):
    assert to_paddle(array).is_contiguous()


@needs_paddle
def test_trainable_parameters_cross_detached():
    import paddle

    theirs, ours = paddle.nn.Linear(2, 3).weight, torch.nn.Linear(2, 3).weight
    assert to_torch(theirs).tolist() == theirs.tolist()
    assert to_paddle(ours).tolist() == ours.tolist()
    assert not theirs.stop_gradient
    with pytest.raises(TypeError, match="only dense"):
        to_numpy(paddle.eye(2).to_sparse_coo(2))


@pytest.mark.parametrize(
    "name", ["uint16", "uint32", "uint64", "float8_e4m3fnuz", "float8_e8m0fnu"]
)
def test_types_that_only_numpy_and_torch_hold(name):
    assert_same_bits(to_numpy(to_torch(patterns(name))), patterns(name))
    if find_spec("paddle"):
        with pytest.raises(TypeError, match=f"Paddle cannot hold dtype {name}"):
            to_paddle(patterns(name))


@pytest.mark.parametrize(
    ("convert", "value", "message"),
    [
        (to_torch, np.array(["a"]), "torch cannot hold dtype str32"),
        (to_torch, np.zeros(2, "datetime64[s]"), "dtype datetime64"),
        (to_torch, np.zeros(2, ml_dtypes.int4), "dtype int4"),
        (to_torch, np.ma.zeros(2), "mask"),
        (to_numpy, torch.empty(2, dtype=torch.bits8), "NumPy cannot hold dtype bits8"),
        (to_numpy, torch.eye(2).to_sparse(), "to_dense"),
        (to_numpy, {"a": [0, torch.empty(2, device="meta")]}, r"at \['a'\]\[1\]: .* meta device"),
        (to_numpy, torch.nn.Identity(), "cannot convert a Identity"),
    ],
)
def test_what_cannot_convert_is_named(convert, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        convert(value)


@pytest.mark.parametrize("route", routes(1))
def test_containers_keep_their_kinds_and_other_values(route):
    pair = collections.namedtuple("Pair", "left right")
    model = torch.nn.BatchNorm1d(3).bfloat16()
    one = torch.ones(1)
    nest = {
        "model": model.state_dict(),
        "more": [(one, 7), pair("a", one), collections.deque([one])],
    }
    arrays = to_numpy(along(route, nest))
    assert arrays["more"] == [(1, 7), pair("a", 1), collections.deque([1])]
    assert [type(arrays["more"][1].right), type(arrays["more"][2][0])] == [np.ndarray] * 2
    assert arrays["model"]._metadata == nest["model"]._metadata
    assert nest["model"]["weight"].dtype is torch.bfloat16
    model.load_state_dict(to_torch(arrays["model"]))


def test_other_mappings():
    content = {"a": torch.ones(1)}
    assert type(to_numpy(collections.UserDict(content))) is collections.UserDict
    for frozen in (types.MappingProxyType, torch.fx.immutable_collections.immutable_dict):
        assert type(to_numpy(frozen(content))["a"]) is np.ndarray
    assert type(content["a"]) is torch.Tensor


def test_a_tensor_list_is_a_list_outside_torch():
    batch = TensorList([torch.ones(1).bfloat16(), torch.ones(2).bfloat16()])
    assert [array.tolist() for array in to_numpy(batch)] == [[1], [1, 1]]
    assert type(to_numpy(batch)) is list
    assert to_torch({"batch": batch}, copy=True)["batch"].shapes == batch.shapes


def test_without_paddle_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "paddle", None)
    assert to_numpy([torch.ones(())]) == [1]
    with pytest.raises(ModuleNotFoundError, match=r'pip install ".\[paddle\]"'):
        to_paddle(torch.ones(1))


@needs_paddle
def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fp8_layer_to_paddle.py"))
    assert "float8_e4m3fn, and the outputs agree" in capsys.readouterr().out
