import copy
import io
import pickle

import accelerate
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import bitlean
from bitlean.nn import Linear4bit, Linear8bitLt, LinearFP8
from tests.helpers import (
    SCHEMES,
    TOLERANCES,
    assert_same,
    decoded,
    layer,
    quantized,
    relative_error,
)
from tests.rounding import product_tolerance

BUILDERS = {
    "int8": lambda *sizes, **more: Linear8bitLt(*sizes, has_fp16_weights=False, **more),
    "int8 with threshold": lambda *sizes, **more: Linear8bitLt(*sizes, True, False, 2.5, **more),
    "trainable": Linear8bitLt,
    "fp4": Linear4bit,
    "nf4": lambda *sizes, **more: Linear4bit(*sizes, quant_type="nf4", **more),
    "nf4 not nested": lambda *sizes, **more: Linear4bit(*sizes, True, None, False, "nf4", **more),
    "e4m3fn": LinearFP8,
    "e5m2": lambda *sizes, **more: LinearFP8(*sizes, quant_type="e5m2", **more),
}
every_layer = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
every_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def input_gradient(module, input):
    input = input.detach().requires_grad_()
    return torch.autograd.grad(module(input).square().sum(), input)[0]


@every_scheme
@pytest.mark.parametrize("rows", [1, 9])
def test_products_are_those_of_the_decoded_weight(matrix_kernels, scheme, rows):
    floats, input = nn.Linear(320, 70), torch.randn(rows, 320, requires_grad=True)
    ours = bitlean.quantize(copy.deepcopy(floats), scheme)
    assert 0 < relative_error(ours.weight.dequantize(), floats.weight) < 0.6 * TOLERANCES[scheme]
    outputs, grad = [ours(input), decoded(ours).double()(input.double())], torch.randn(rows, 70)
    assert relative_error(*outputs) < product_tolerance(scheme)
    assert relative_error(*(torch.autograd.grad(y, input, grad)[0] for y in outputs)) < 2e-6


@every_layer
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 2), (96, 2), (127, 33)])
def test_any_shape_and_stride(build, inputs, outputs):
    module = build(inputs, outputs)
    assert isinstance(module, nn.Linear)
    assert (module.weight.shape, module.weight.dtype) == ((outputs, inputs), torch.float32)
    exact = nn.Linear(inputs, outputs)
    exact.weight.data, exact.bias = module.weight.dequantize(), module.bias
    for input in (
        torch.randn(inputs),
        torch.randn(0, inputs),
        torch.randn(2, 0, inputs),
        torch.randn(2, 3, 2, inputs),
        torch.randn(inputs, 7).T,
        torch.randn(9, 2 * inputs)[1::2, ::2],
        torch.randn(inputs).expand(6, inputs),
    ):
        outputs = [m(input.requires_grad_()) for m in (module, exact)]
        rounds = getattr(module.weight, "scheme", None) == "int8"
        torch.testing.assert_close(*outputs, atol=0.025 if rounds else 2e-6, rtol=0)
        grad = torch.randn_like(outputs[0])
        torch.testing.assert_close(*(torch.autograd.grad(y, input, grad)[0] for y in outputs))


@every_scheme
@pytest.mark.parametrize("rows", [1, 8])
def test_zero_rows_give_the_bias(matrix_kernels, scheme, rows):
    exact, input = nn.Linear(64, 8), torch.randn(rows, 64)
    exact.weight.data[2], input[0] = 0, 0
    module = bitlean.quantize(exact, scheme)
    output = module(input)
    assert_same(output[0], module.bias)
    assert_same(output[:, 2], module.bias[2].expand(rows))
    assert input_gradient(module, input).isfinite().all()
    assert not quantized(torch.zeros(3, 300), scheme).dequantize().any()


@every_scheme
def test_strides_do_not_change_the_codes(scheme):
    floats = torch.randn(64, 128)
    for view in (floats[::2], floats.T):
        assert_same(
            quantized(view, scheme).matrix.parts, quantized(view.contiguous(), scheme).matrix.parts
        )


@every_scheme
def test_a_huge_input_column(matrix_kernels, scheme):
    module, input = layer(scheme, 256, 64), torch.randn(8, 256)
    input[:, 5] = 1e5
    assert relative_error(module(input), decoded(module)(input)) < product_tolerance(scheme)


@every_scheme
@pytest.mark.parametrize("rows", [1, 8])
def test_half_sums_do_not_overflow(matrix_kernels, scheme, rows):
    weight = quantized(torch.full((4, 1024), 0.01, dtype=torch.half), scheme)
    output = nn.functional.linear(torch.full((rows, 1024), 5.0, dtype=torch.half), weight)
    torch.testing.assert_close(
        output, torch.full((rows, 4), 51.2, dtype=torch.half), rtol=0.025, atol=0
    )


@every_layer
@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_stays_in_its_row(matrix_kernels, build, rows, poison):
    module, input = build(64, 10), torch.randn(rows, 64).clamp(-2, 2)
    clean = module(input)
    input[1, 7] = poison
    output = module(input)
    assert not output[1].isfinite().any()
    others = torch.arange(rows) != 1
    torch.testing.assert_close(output[others], clean[others], atol=0.03, rtol=0)


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("rows", [2, 50])
def test_threshold_keeps_outliers_from_coarsening_the_rest(matrix_kernels, frozen, rows):
    floats, input = torch.randn(40, 128), torch.randn(rows, 128)
    input[:, 3] = 300
    errors = []
    for threshold in (0.0, 6.0):
        module = Linear8bitLt(128, 40, False, has_fp16_weights=not frozen, threshold=threshold)
        module.load_state_dict({"weight": floats})
        assert module.threshold == threshold
        errors.append(
            relative_error(module(input), input @ quantized(floats, "int8").dequantize().T)
        )
    assert errors[1] < errors[0] / 10


def test_the_columns_of_the_largest_weights_are_exact():
    floats = torch.randn(20, 512)
    floats[4, 100], floats[9, 7] = 50, -40
    for scheme in set(SCHEMES) - {"int4"}:  # which has the layout of GGUF's IQ4_NL
        assert_same(quantized(floats, scheme).dequantize()[:, [7, 100]], floats[:, [7, 100]])


def test_the_trainable_layer_learns_and_keeps_a_float_state_dict():
    module, input, target = Linear8bitLt(32, 4), torch.randn(64, 32), nn.Linear(32, 4)
    optimizer = torch.optim.Adam(module.parameters(), lr=0.02)
    for _ in range(150):
        optimizer.zero_grad()
        loss = (module(input) - target(input).detach()).square().mean()
        loss.backward()
        optimizer.step()
    assert loss < 1e-3
    target.load_state_dict(module.state_dict())


def test_the_trainable_layer_has_the_float_layers_gradients_whatever_eval_does():
    module, exact = Linear8bitLt(40, 6), nn.Linear(40, 6)
    exact.load_state_dict(module.state_dict())
    input, grad = torch.randn(2, 5, 40, requires_grad=True), torch.randn(2, 5, 6)
    with torch.no_grad():
        module.eval()(input)
    module.train()
    assert_same(module.weight, exact.weight)
    gradients = [
        torch.autograd.grad(m(input), [input, *m.parameters()], grad) for m in (module, exact)
    ]
    torch.testing.assert_close(*gradients)


@every_layer
def test_copies_give_the_same_output(build):
    module, input = build(96, 20), torch.randn(7, 96)
    expected = module(input)
    module.load_state_dict(module.state_dict())
    from_safetensors, assigned, from_file = (
        build(96, 20),
        build(96, 20, device="meta"),
        build(96, 20),
    )
    from_safetensors.load_state_dict(
        safetensors.torch.load(safetensors.torch.save(module.state_dict()))
    )
    assigned.load_state_dict(module.state_dict(), assign=True)
    torch.save(module.state_dict(), file := io.BytesIO())
    from_file.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    copies = [
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        from_safetensors,
        from_file,
    ]
    for other in (module, assigned, *copies):
        assert_same(other(input), expected)
        assert other.state_dict().keys() == module.state_dict().keys()
        assert [name for name, _ in other.named_parameters()] == ["weight", "bias"]
    module.reset_parameters()
    assert not torch.equal(module.weight, copies[0].weight)
    for other in copies:
        assert_same(other(input), expected)


@every_scheme
def test_a_float_state_dict_is_quantized_as_it_loads(scheme):
    exact = nn.Linear(256, 20)
    expected = bitlean.quantize(copy.deepcopy(exact), scheme).state_dict()
    with torch.device("meta"):
        skeletons = [layer(scheme, 256, 20) for _ in range(2)]
    for module, assign in [
        (layer(scheme, 256, 20), False),
        (skeletons[0].to_empty(device="cpu"), False),
        (skeletons[1], True),
    ]:
        module.load_state_dict(exact.state_dict(), assign=assign)
        assert_same(module.state_dict(), expected)


def test_state_that_does_not_fit_is_refused():
    state = layer("nf4", 64, 8).state_dict()
    with pytest.raises(RuntimeError, match="saved as nf4, and this layer is fp4"):
        layer("fp4", 64, 8).load_state_dict(state)
    with pytest.raises(RuntimeError, match="size mismatch"):
        layer("nf4", 32, 16).load_state_dict(state)
    with pytest.raises(RuntimeError, match="size mismatch"):
        nn.Linear(64, 8).load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match="'scale_codes' should be 8 "):
        layer("nf4", 64, 8).load_state_dict(state | {"weight_scale_codes": torch.zeros(3).byte()})
    with pytest.raises(RuntimeError, match="scales are missing"):
        layer("int8", 64, 8).load_state_dict({"weight": torch.zeros(8, 64).char()}, strict=False)


@every_layer
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.double])
def test_casts(build, dtype):
    module, input = build(64, 12), torch.randn(5, 64, requires_grad=True)
    expected = module(input)  # its graph stays alive
    module.to(dtype)
    output = module(input.to(dtype))
    assert module.weight.dtype is output.dtype is dtype
    assert relative_error(output, expected) < 0.03
    assert module.to("meta")(input.to("meta", dtype)).shape == (5, 12)


@every_scheme
def test_casts_do_not_touch_the_codes(scheme):
    module = layer(scheme, 64, 12, bias=False)
    before = copy.deepcopy(module.state_dict())
    module.half().to("cpu").eval().float()
    module.weight.data = module.weight.data.to(torch.bfloat16)
    assert module.weight.dtype is torch.bfloat16
    assert_same(module.state_dict(), before)


@every_layer
def test_autocast(build):
    module, input = build(64, 12), torch.randn(5, 64, requires_grad=True)
    with torch.autocast("cpu"):
        output = module(input)
    output.sum().backward()
    assert output.dtype is torch.bfloat16
    assert input.grad.dtype is module.bias.grad.dtype is torch.float32
    assert relative_error(output, module(input)) < 0.03


@every_layer
def test_inference_mode(build):
    input = torch.randn(5, 64)
    with torch.inference_mode():
        module = build(64, 12)
        expected = module(input)
        assert_same(module.to("cpu", torch.float32)(input), expected)
        torch.testing.assert_close(
            input @ module.weight.T + module.bias, expected, atol=0.03, rtol=0
        )


@pytest.mark.sampled(4)
@pytest.mark.parametrize("name", ["int8 with threshold", "trainable", "nf4", "e4m3fn"])
def test_compile(name):
    torch.compiler.reset()
    model = nn.Sequential(BUILDERS[name](96, 40), nn.ReLU(), BUILDERS[name](40, 3))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for rows in (5, 9):
        input = torch.randn(rows, 96)
        assert_same(compiled(input), model(input))
        torch.testing.assert_close(input_gradient(compiled, input), input_gradient(model, input))
    model.bfloat16()
    with torch.no_grad():
        assert_same(compiled(input.bfloat16()), model(input.bfloat16()))


@every_layer
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(build, reentrant):
    model, input = nn.Sequential(build(64, 64), nn.Tanh(), build(64, 5)), torch.randn(7, 64)
    expected = input_gradient(model, input)
    checkpoint(model, input.requires_grad_(), use_reentrant=reentrant).square().sum().backward()
    assert_same(input.grad, expected)


@pytest.mark.parametrize(("scheme", "limit"), [("int8", 1.05), ("nf4", 0.55)])
def test_no_float_weight_is_built_or_kept(matrix_kernels, scheme, limit):
    module, input = layer(scheme, 1024, 1024), torch.randn(6, 1024, requires_grad=True)
    saved = []
    with (
        profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler,
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        module(input).sum().backward()
    assert max(event.self_cpu_memory_usage for event in profiler.events()) <= 2 * 1024**2
    held = [*saved, *module.state_dict().values(), *vars(module.weight).values()]
    storages = {t.data_ptr(): t.nbytes for t in held if type(t) is torch.Tensor}
    assert sum(storages.values()) <= limit * 1024**2


def test_compute_dtype_rounds_the_input():
    module, input = Linear4bit(64, 8, False, torch.bfloat16), torch.randn(3, 64)
    output = module(input)
    assert output.dtype is torch.float32
    assert_same(output, nn.functional.linear(input.bfloat16(), module.weight).float())


def test_double_quantization_is_on_and_saves_bytes():
    nested, plain = (Linear4bit(512, 512, compress_statistics=c).weight for c in (True, False))
    assert Linear4bit(512, 512).weight.stored_bytes == nested.stored_bytes < plain.stored_bytes
    assert nested.error < 1.01 * plain.error


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Linear8bitLt(4, 4, threshold=-1), "threshold must be"),
        (lambda: Linear8bitLt(4, 4, index=0), "index has no effect"),
        (lambda: Linear4bit(4, 4, quant_type="int3"), "'nf4' or 'fp4'"),
        (lambda: Linear4bit(4, 4, compute_dtype="bfloat16"), "compute_dtype"),
        (lambda: Linear4bit(4, 4, quant_storage=torch.bfloat16), "leave out quant_storage"),
        (lambda: LinearFP8(4, 4, quant_type="e3m4"), "'e4m3fn' or 'e5m2'"),
        (lambda: LinearFP8(0, 4), "1 to 16,777,216"),
        (lambda: Linear4bit(2**25, 2**25), "1 to 16,777,216"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@every_layer
def test_bad_inputs(build):
    module = build(8, 4)
    with pytest.raises(RuntimeError, match="last dimension must be 8"):
        module(torch.randn(2, 9))
    with pytest.raises(TypeError, match="takes dense floats"):
        module(torch.ones(2, 8, dtype=torch.long))
    module.bias = nn.Parameter(torch.zeros(3))
    with pytest.raises(RuntimeError, match="bias must have shape"):
        module(torch.randn(2, 8))


def test_accelerates_empty_weights():
    with accelerate.init_empty_weights():
        module = Linear4bit(64, 8)
    module.load_state_dict(nn.Linear(64, 8).state_dict(), assign=True)
    assert module(torch.randn(2, 64)).isfinite().all()


def test_freezing_keeps_the_threshold():
    assert bitlean.quantize(Linear8bitLt(64, 8, threshold=6)).threshold == 6
