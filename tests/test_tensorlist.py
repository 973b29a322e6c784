import copy
import operator
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from bitlean import TensorList
from tests.helpers import assert_same

SHAPES = [(1, 2, 3), (1, 4, 3), (1, 1, 3)]
OPERATORS = [
    getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "pow")
]


def batch(shapes=SHAPES, dtype=torch.float32, requires_grad=False):
    values = [(1 + 3 * torch.rand(shape)).to(dtype) for shape in shapes]
    return TensorList(tensor.requires_grad_(requires_grad) for tensor in values)


def assert_items(actual, expected):
    assert type(actual) is TensorList
    assert_same(list(actual), list(expected))


def test_describes_itself():
    tensors = batch()
    assert (len(tensors), tensors.size(0), tensors.ndim) == (3, 3, 4)
    assert (tensors.dtype, tensors.device) == (torch.float32, torch.device("cpu"))
    assert tensors[-1] is list(tensors)[2]
    assert tensors[1:].shapes == SHAPES[1:]
    assert repr(tensors) == f"TensorList(shapes={SHAPES}, dtype=torch.float32, device='cpu')"
    assert_items(pickle.loads(pickle.dumps(tensors)), copy.deepcopy(tensors))
    with pytest.raises(ValueError, match="only dimension 0"):
        tensors.size(1)


@pytest.mark.parametrize(
    ("odd", "error"),
    [
        (torch.ones(1, 1), ValueError),
        (torch.ones(1).half(), ValueError),
        (torch.ones(1, device="meta"), ValueError),
        (1.0, TypeError),
    ],
)
def test_mixed_items_are_named(odd, error):
    with pytest.raises(error, match="item 2"):
        TensorList([torch.ones(1), torch.ones(2), odd])


def test_an_empty_list_is_refused():
    with pytest.raises(ValueError, match="at least one"):
        TensorList([])


def test_casts():
    tensors, half = batch(), batch(dtype=torch.bfloat16)
    expected = [tensor.bfloat16() for tensor in tensors]
    assert_items(tensors.to("cpu", dtype=torch.bfloat16), expected)
    assert_items(tensors.type(torch.bfloat16), expected)
    assert_items(tensors.type_as(half), expected)
    assert_items(tensors.type_as(half[0]), expected)
    assert tensors.to("meta").device.type == "meta"
    assert tensors.type() == "torch.FloatTensor"
    with pytest.raises(TypeError, match="not str"):
        tensors.type_as("cpu")


def test_squeeze_counts_the_list_as_dimension_0():
    tensors = batch()
    assert tensors.squeeze(1).shapes == tensors.squeeze(-3).shapes == [(2, 3), (4, 3), (1, 3)]
    assert tensors.squeeze(-1).shapes == SHAPES
    for dim in (0, -4):
        with pytest.raises(ValueError, match="the list itself"):
            tensors.squeeze(dim)
    with pytest.raises(ValueError, match="size 1 in item 2 and 2 in item 0"):
        tensors.squeeze(2)
    with pytest.raises(IndexError):
        tensors.squeeze(4)


# Each operand, and what it stands for beside each item.
def shared(value, meaning=None):
    return value, [value if meaning is None else meaning] * 3


def paired(values):
    return values, list(values)


OPERANDS = {
    "int": lambda: shared(2),
    "float": lambda: shared(1.1),
    "NumPy float": lambda: shared(np.float64(1.5), 1.5),
    "NumPy int": lambda: shared(np.int32(2), 2),
    "NumPy bfloat16": lambda: shared(ml_dtypes.bfloat16(1.5), 1.5),
    "0-d tensor": lambda: shared(torch.tensor(1.1)),
    "one element": lambda: shared(torch.tensor([1.1])),
    "numbers": lambda: paired([1.0, 2.5, 3.0]),
    "tuple": lambda: paired(tuple(batch())),
    "TensorList": lambda: paired(batch(dtype=torch.float64)),
    "vector": lambda: paired(torch.tensor([1.0, 2.5, 3.0])),
    "matrix": lambda: paired(1 + torch.rand(3, 3)),
}


@pytest.mark.parametrize("operand", OPERANDS)
@pytest.mark.parametrize("apply", OPERATORS)
def test_arithmetic_is_that_of_each_item(apply, operand):
    other, meanings = OPERANDS[operand]()
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        tensors = batch(dtype=dtype)
        assert_items(apply(tensors, other), map(apply, tensors, meanings))
        assert_items(apply(other, tensors), map(apply, meanings, tensors))


@given(
    shapes=st.integers(0, 3).flatmap(
        lambda ndim: st.lists(st.tuples(*[st.integers(0, 4)] * ndim), min_size=1, max_size=12)
    ),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.half, torch.int32]),
    apply=st.sampled_from(OPERATORS),
    kind=st.sampled_from(["number", "tensor", "vector", "list", "TensorList"]),
    number=st.integers(1, 5) | st.floats(-8, 8),
    reflected=st.booleans(),
    tracks=st.booleans(),
)
@settings(max_examples=400)
def test_equals_a_plain_loop(shapes, dtype, apply, kind, number, reflected, tracks):
    tensors = batch(shapes, dtype, requires_grad=tracks and dtype.is_floating_point)
    if kind in ("number", "tensor"):
        other = number if kind == "number" else torch.tensor(number)
        partners = [other] * len(shapes)
    elif kind == "vector":
        other = 1 + torch.rand(len(shapes))
        partners = list(other) if len(shapes) > 1 else [other]
    else:
        partners = list(batch(shapes))
        other = partners if kind == "list" else TensorList(partners)
    order = slice(None, None, -1 if reflected else 1)
    actual = apply(*(tensors, other)[order])
    expected = [apply(*pair[order]) for pair in zip(tensors, partners, strict=True)]
    assert_items(actual, expected)
    if tensors[0].requires_grad and apply is not operator.floordiv:
        grads = [
            torch.autograd.grad([x.sum() for x in y], list(tensors)) for y in (actual, expected)
        ]
        assert_same(*grads)


def test_vmap():
    tensors = batch([(2, 3), (2, 5)] * 6)
    assert_items(torch.vmap(lambda x: -(x * 2 + x))(tensors), -(tensors * 2 + tensors))


def test_negation_and_pow():
    tensors = batch(SHAPES * 4)
    assert_items(-tensors, (-tensor for tensor in tensors))
    assert_items(tensors.pow(2), (tensor.pow(2) for tensor in tensors))


@pytest.mark.parametrize("apply", OPERATORS)
@pytest.mark.parametrize(
    ("other", "error", "message"),
    [
        ([1, 2], ValueError, "item 2 has no partner"),
        (torch.ones(4), ValueError, "item 3 has no partner"),
        (torch.ones(1, 1), ValueError, "item 1 has no partner"),
        (torch.ones(3, 2, 3), ValueError, "item 1 has shape"),
        ([1, 1, torch.ones(1).double()], ValueError, "item 2 has ndim 3, dtype torch.float64"),
        ([1, "2", 3], TypeError, "item 1 of the operand is a str"),
        ("2", TypeError, None),
        (None, TypeError, None),
        (np.ones(3), TypeError, None),
    ],
)
def test_bad_operands(apply, other, error, message):
    for operands in ((batch(), other), (other, batch())):
        with pytest.raises(error, match=message):
            apply(*operands)


def loss_of(tensors, weights):
    return sum(item.sum() for item in -(2 / tensors + weights * tensors**2 - 1).squeeze(1))


def gradients(function):
    torch.manual_seed(0)
    tensors, weights = batch(requires_grad=True), torch.rand(3, requires_grad=True)
    return torch.autograd.grad(function(tensors, weights), [*tensors, weights])


@pytest.mark.parametrize(
    "function",
    [
        loss_of,
        lambda *inputs: checkpoint(loss_of, *inputs, use_reentrant=False),
        lambda *inputs: torch.compile(loss_of, fullgraph=True, backend="aot_eager")(*inputs),
    ],
    ids=["eager", "checkpointed", "compiled"],
)
def test_gradients_flow(function):
    def by_hand(tensors, weights):
        return sum(-(2 / t + w * t**2).sum() for t, w in zip(tensors, weights, strict=True))

    torch.testing.assert_close(gradients(function), gradients(by_hand))


def test_each_item_can_go_backward_alone():
    tensors = batch(SHAPES * 4, requires_grad=True)
    for item in tensors * tensors:
        item.sum().backward()
    assert_same([tensor.grad for tensor in tensors], [2 * tensor for tensor in tensors])


@pytest.mark.parametrize("apply", OPERATORS)
def test_a_tensor_on_the_left_compiles(apply):
    torch.compiler.reset()
    tensors, weights = batch(), torch.rand(3)
    function = torch.compile(lambda a, b: apply(a, b), fullgraph=True, backend="aot_eager")
    assert_items(function(weights, tensors), map(apply, weights, tensors))


def test_a_changing_number_does_not_compile_again_and_again():
    torch.compiler.reset()
    tensors = batch()
    function = torch.compile(lambda x, t: x * t, fullgraph=True, backend="aot_eager")
    for number in [*(step / 16 for step in range(16)), np.float32(1.5)]:
        assert_items(function(tensors, number), (tensor * float(number) for tensor in tensors))


def test_a_bad_index_is_named():
    with pytest.raises(IndexError, match="TensorList of 3 items"):
        batch()[3]
    with pytest.raises(TypeError, match=r"not \(0, 1\)"):
        batch()[0, 1]


def test_other_torch_functions_refuse_it():
    with pytest.raises(TypeError, match="TensorList"):
        torch.sin(batch())


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_function_returns_one(dynamic):
    torch.compiler.reset()
    function = torch.compile(
        lambda x: (x * 2 + x).to(torch.half), fullgraph=True, dynamic=dynamic, backend="aot_eager"
    )
    for shapes in (SHAPES, [(2, 5, 7), (3, 3, 2)] * 5):
        tensors = batch(shapes)
        assert_items(function(tensors), ((t * 2 + t).half() for t in tensors))


def test_is_a_pytree():
    tensors = batch()
    assert_items(pytree.tree_map(torch.sin, {"x": tensors})["x"], map(torch.sin, tensors))
    assert repr(pytree.tree_map(torch.numel, tensors)) == "TensorList([6, 12, 3])"
    assert pytree.keystr(pytree.tree_flatten_with_path(tensors)[0][1][0]) == "[1]"
    assert_items(torch.func.grad(lambda x: x.to_packed().square().sum())(tensors), 2 * tensors)


def test_padding():
    tensors = TensorList([torch.tensor([[1, 2]]), torch.tensor([[3], [4]])])
    assert tensors.to_padded(-1).tolist() == [[[1, 2], [-1, -1]], [[3, -1], [4, -1]]]
    assert_items(
        TensorList.from_padded(tensors.to_padded(), torch.tensor([[1, 2], [2, 1]])), tensors
    )


ROUND_TRIPS = {
    "padded": lambda x: TensorList.from_padded(x.to_padded(), x.shapes),
    "flat": lambda x: TensorList.from_packed(x.to_packed(), x.shapes),
    "packed": lambda x: TensorList.from_packed(x.to_packed(-2), x.shapes, -2),
    "nested": lambda x: TensorList.from_nested(x.to_nested()),
}


@pytest.mark.parametrize("shapes", [SHAPES, [(2, 3), (0, 3), (5, 3)], [(2, 2)]], ids=str)
@pytest.mark.parametrize("form", ROUND_TRIPS)
def test_round_trips_keep_values_and_gradients(form, shapes):
    tensors = batch(shapes, requires_grad=True)
    result = ROUND_TRIPS[form](tensors)
    assert_items(result, tensors)
    sum(item.square().sum() for item in result).backward()
    assert_same([tensor.grad for tensor in tensors], [2 * tensor for tensor in tensors])


def test_the_nested_tensor_is_jagged_and_computes():
    tensors, layer = batch([(2, 3), (5, 3)]), torch.nn.Linear(3, 4)
    nested = tensors.to_nested()
    assert (nested.layout, nested.offsets().tolist()) == (torch.jagged, [0, 2, 7])
    torch.testing.assert_close(
        list(TensorList.from_nested(layer(nested))), list(map(layer, tensors))
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: batch([(1, 2), (3, 4)]).to_nested(), "item 1 .* only in dimension 1"),
        (lambda: batch().to_packed(1), "item 1 .* only in dimension 1"),
        (lambda: TensorList.from_packed(torch.ones(5), [(2,), (2,)]), r"pack into \(4,\)"),
        (lambda: TensorList.from_packed(torch.ones(5), [2, 3]), "one whole shape per item"),
        (lambda: TensorList.from_padded(torch.ones(2, 3), [(2,), (4,)]), "item 1 .* does not fit"),
        (lambda: TensorList.from_padded(torch.ones(2, 3), [(2,), (-1,)]), "item 1 cannot"),
        (lambda: TensorList.from_padded(torch.ones(2, 3), [(2,)]), "1 shapes do not fit"),
    ],
)
def test_shapes_that_do_not_fit(call, message):
    with pytest.raises(ValueError, match=message):
        call()
