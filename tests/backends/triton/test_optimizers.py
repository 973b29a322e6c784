"""The suite of tests/backends/test_kernels.py, and what only a GPU's step has."""

import itertools

import pytest
import torch

from bitlean import optim
from bitlean.backends.reference import optimizer_step as reference
from tests.backends.cases import OPTIONS, outcome
from tests.backends.cases import SHAPES as ALL_SHAPES
from tests.backends.triton.devices import DEVICE, HAS_GPU, TRITON, assert_same_values, needs_gpu
from tests.helpers import DTYPES, INSTRUCTION_SETS, VARIANTS, make, train, use_kernels

pytestmark = pytest.mark.usefixtures("unchecked")

# Compiling and interpreting are slow, so each variant and set of options gets one of the dtypes.
CASES = [(v, o, DTYPES[i % 3]) for i, (v, o) in enumerate(itertools.product(VARIANTS, OPTIONS))]
SHAPES = ALL_SHAPES if HAS_GPU else [(3, 300), (5, 64)]
STEPS = range(6) if HAS_GPU else (1, 3, 2)


def assert_like_reference(variant, dtype, options, shapes=SHAPES, **more):
    actual = outcome(TRITON, variant, dtype, options, shapes, device=DEVICE, steps=STEPS, **more)
    assert_same_values(actual, outcome("reference", variant, dtype, options, shapes, steps=STEPS))


def parameters(*shapes, dtype=torch.float32, device=DEVICE):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.nn.Parameter(torch.randn(s, generator=generator).to(device, dtype)) for s in shapes
    ]


@pytest.mark.sampled(7)
@pytest.mark.parametrize(("variant", "options", "dtype"), CASES, ids=str)
def test_kernels_match_reference(variant, options, dtype):
    assert_like_reference(variant, dtype, OPTIONS[options])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_four_bits(dtype):
    assert_like_reference("adamw", dtype, {"optim_bits": 4})


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", ["all", "8 bits"])
def test_many_shapes_in_one_launch(options):
    shapes = [(), (0, 4), (1,), (255,), (70, 7), (9000,), (2, 3, 11), (40, 32)]
    assert_like_reference("adamw", torch.bfloat16, OPTIONS[options], shapes)


def test_a_program_that_takes_several_turns(monkeypatch):
    """As on a GPU. The interpreter otherwise takes all of a program's blocks at once."""
    from bitlean.backends.triton import optimizer_step

    constants = optimizer_step._constants
    monkeypatch.setattr(
        optimizer_step, "_constants", lambda *kind: constants(*kind) | {"BLOCKS": 4}
    )
    assert_like_reference("adamw", torch.bfloat16, {"max_unorm": 0.01}, [(5, 300)])


def test_strided_parameters():
    assert_like_reference(
        "adamw", torch.float32, OPTIONS["nearest"], layout=lambda t: t.T.contiguous().T
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_pattern_loads_and_rounds_as_in_torch(dtype):
    patterns = torch.arange(-32768, 32768, dtype=torch.int16).view(dtype)
    param = torch.nn.Parameter(patterns.to(DEVICE, copy=True))
    param.grad = patterns.roll(1).to(DEVICE)
    make("descent", [param], lr=0.3, weight_decay=0, stochastic_rounding=False).step()
    assert_same_values(
        param.detach(), (patterns.float() - patterns.roll(1).float() * 0.3).to(dtype)
    )


def test_one_launch_steps_all_tensors(monkeypatch):
    from bitlean.backends.triton import optimizer_step

    launch, launches = optimizer_step.launch, []
    monkeypatch.setattr(optimizer_step, "launch", lambda *a, **k: launches.append(launch(*a, **k)))
    monkeypatch.delattr(reference, "_advance")
    params = parameters((64, 64), (4096,), (20, 256))
    train(optim.AdamW8bit([{"params": params[:1], "lr": 0.1}, {"params": params[1:]}]), 2)
    assert len(launches) == 2


@pytest.mark.skipif(not INSTRUCTION_SETS, reason="needs the native library")
def test_state_resumes_on_the_other_device():
    def run(kernels_by_stage):
        (param,), saved = parameters((20, 256), dtype=torch.bfloat16), None
        for stage, kernels in enumerate(kernels_by_stage):
            param = torch.nn.Parameter(param.detach().to(DEVICE if kernels == TRITON else "cpu"))
            with use_kernels(kernels):
                optimizer = optim.AdamW8bit([param])
                optimizer.load_state_dict(saved or optimizer.state_dict())
                train(optimizer, [2 * stage, 2 * stage + 1])
                saved = optimizer.state_dict()
        return param

    assert_same_values(run(["avx2", TRITON, "avx2"]), run(["reference"] * 3))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("variant", [*VARIANTS, "muon"])
def test_steps_counted_on_the_device_follow_a_tensor_rate(variant):
    results = []
    for capturable in (True, False):
        params, lr = parameters((16, 256), (5,)), torch.tensor(2.0**-6, device=DEVICE)
        options = {
            "lr": lr,
            "capturable": capturable,
            "percentile_clipping": 5 if variant == "lamb" else 100,
        }
        optimizer = (
            optim.Muon8bit(params, **options)
            if variant == "muon"
            else make(variant, params, **options)
        )
        params[0].grad = torch.ones_like(params[0])
        optimizer.step()  # so that the two counts differ
        lr *= 0.5
        train(optimizer, 1)
        results.append((params, [optimizer.state[param]["step"] for param in params]))
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-7, check_device=False)


@pytest.mark.parametrize("capturable", [True, False])
def test_grad_scaler_unscales_and_skips(capturable):
    (scaled,), (plain,) = parameters((4096,)), parameters((4096,))
    options = {"percentile_clipping": 5, "eps": 1.0}
    optimizer = optim.AdamW8bit([scaled], capturable=capturable, **options)
    scaler = torch.amp.GradScaler(DEVICE.type)
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(scaled.square().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    plain.square().sum().backward()
    (other := optim.AdamW8bit([plain], **options)).step()
    assert_same_values((scaled, optimizer.state[scaled]), (plain, other.state[plain]))


def test_a_step_reads_no_tensor_on_the_host(monkeypatch):
    options = {"percentile_clipping": 5, "block_wise": False, "capturable": True}
    lr = torch.tensor(0.01, device=DEVICE)
    train(optimizer := optim.LAMB8bit(parameters((16, 256), (5,)), lr, **options), 1)
    for name in ("item", "tolist", "__bool__", "__int__", "__float__"):
        monkeypatch.setattr(torch.Tensor, name, lambda _, name=name: pytest.fail(f"{name} waits"))
    optimizer.step()


def test_elements_past_two_to_the_31(monkeypatch):
    """Only the last program runs, so on a CPU the memory before it is never touched."""
    from bitlean.backends.step import ParamStep, Update
    from bitlean.backends.triton import optimizer_step
    from bitlean.numerics.blocks import Storage
    from bitlean.numerics.rounding import seed_at
    from bitlean.optim.sgd import MOMENTUM_RULE

    def job(rows, device, seed):
        dtypes = torch.bfloat16, torch.int8, torch.int16
        param, codes, grids = (
            torch.empty(rows, n, dtype=d, device=device)
            for n, d in zip((8192, 8192, 32), dtypes, strict=True)
        )
        param[-1], codes[-1], grids[-1] = torch.linspace(-1, 1, 8192), 0, 0
        return ParamStep(
            Update(MOMENTUM_RULE, 0.3, (0.9, 1.0)),
            param,
            param,
            None,
            Storage.BLOCKWISE,
            [codes, grids],
            seed,
        )

    def last_program(kernel, programs, device, jobs, *rest, **options):
        jobs[0, 0] = 1 - programs
        launch(kernel, 1, device, jobs, *rest, **options)

    launch = optimizer_step.launch
    monkeypatch.setattr(optimizer_step, "launch", last_program)
    optimizer_step.step([huge := job(2**18 + 3, DEVICE, 7)])
    reference.step([tail := job(1, "cpu", seed_at(7, (2**18 + 2) * 8192))])
    assert_same_values(
        [t[-1] for t in (huge.param, *huge.state)], [t[-1] for t in (tail.param, *tail.state)]
    )


@needs_gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_no_step_waits_for_the_device(variant):
    train(optimizer := make(variant, parameters((70, 70), (5,)), percentile_clipping=5), 2)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(state["step"] == 3 for state in optimizer.state.values())


@needs_gpu
@pytest.mark.parametrize("variant", ["adamw", "lamb", "ademamix"])
def test_a_graph_replays_steps(variant):
    results = []
    for graphed in (True, False):
        params, lr = (
            parameters((70, 70), (5,), dtype=torch.bfloat16),
            torch.tensor(0.01, device=DEVICE),
        )
        train(optimizer := make(variant, params, lr=lr, capturable=True), 1)
        if graphed:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
        for _ in range(4):
            lr *= 0.5
            graph.replay() if graphed else optimizer.step()
        results.append(params)
    assert_same_values(*results)
