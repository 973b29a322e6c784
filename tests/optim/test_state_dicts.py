import copy
import io
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from bitlean import optim
from tests.helpers import (
    VARIANTS,
    assert_same,
    is_quantized,
    make,
    parameter,
    relative_error,
    train,
    twin,
    use_kernels,
    use_threads,
)
from tests.optim import frozen_sample


def through_file(state_dict):
    torch.save(state_dict, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "options",
    [{}, {"optim_bits": 32}, {"block_wise": False, "percentile_clipping": 9, "lr": 0.02}],
    ids=str,
)
@pytest.mark.parametrize("variant", VARIANTS)
def test_resumes_bit_for_bit_elsewhere(variant, options):
    params = [parameter(130, 300, dtype=torch.bfloat16), parameter(7)]
    straight = make(variant, params, **options)
    train(straight, 5)
    saved, copies = through_file(straight.state_dict()), list(map(twin, params))
    train(straight, range(5, 10))

    resumed = VARIANTS[variant][0](copies, optim_bits=options.get("optim_bits", 8))
    resumed.load_state_dict(saved)
    with use_threads(1), use_kernels("scalar"):
        train(resumed, range(5, 10))
    assert_same(copies, params)
    assert_same(resumed.state_dict()["state"], straight.state_dict()["state"])


def test_state_is_plain_versioned_tensors():
    optimizer = optim.AdamW8bit([parameter(5000), parameter(3)], percentile_clipping=5)
    train(optimizer, 1)
    state_dict = optimizer.state_dict()
    assert state_dict.keys() == {"state", "param_groups"}
    for state in state_dict["state"].values():
        assert state["format_version"] == 1
        assert save(state)  # refuses all but dense tensors that share no memory


def test_loading_does_not_share_memory_with_the_source():
    first = optim.AdamW8bit([parameter(5000)])
    train(first, 1)
    before = copy.deepcopy(first.state_dict())
    second = optim.AdamW8bit([parameter(5000)])
    second.load_state_dict(first.state_dict())
    train(second, 1)
    assert_same(first.state_dict()["state"], before["state"])


def test_rows_of_the_state_are_the_state_of_those_rows():
    param = parameter(130, 300)
    whole = optim.AdamW8bit([param])
    train(whole, 3)
    saved = whole.state_dict()
    rows = {key: t[44:87] if t.ndim else t for key, t in saved["state"][0].items()}
    shard = optim.AdamW8bit([twin(param[44:87])])
    shard.load_state_dict({**saved, "state": {0: rows}})
    for name in ("exp_avg", "exp_avg_sq"):
        expected = whole.torch_state_dict()["state"][0][name][44:87]
        assert_same(shard.torch_state_dict()["state"][0][name], expected)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flatten", [False, True])
def test_passes_through_distributed_checkpointing(tmp_path, flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    model = torch.nn.Linear(100, 100)
    optimizer = optim.AdamW8bit(model.parameters())
    train(optimizer, 3)
    checkpoint.save(
        get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=tmp_path
    )
    other = copy.deepcopy(model)
    other.zero_grad()
    resumed = optim.AdamW8bit(other.parameters())
    checkpoint.load(
        loaded := get_optimizer_state_dict(other, resumed, options=options), checkpoint_id=tmp_path
    )
    set_optimizer_state_dict(other, resumed, loaded, options=options)
    train(optimizer, 2)
    train(resumed, 2)
    assert_same(other.state_dict(), model.state_dict())


TORCH_CASES = [
    ("AdamW", {"amsgrad": True}),
    ("Adam", {"weight_decay": 0.001}),
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
    ("Adagrad", {"lr_decay": 0.1}),
]


@pytest.mark.parametrize("exporting", [False, True])
@pytest.mark.parametrize(("bits", "limit"), [(32, 1e-3), (8, 0.05)])
@pytest.mark.parametrize(("name", "options"), TORCH_CASES, ids=str)
def test_goes_on_from_torch_and_back(name, options, bits, limit, exporting):
    ours, theirs = getattr(optim, f"{name}{bits}bit"), getattr(torch.optim, name)
    param = parameter(5000)
    if name == "Adam":
        options = {**options, "decoupled_weight_decay": False}
    source = (ours if exporting else theirs)([param], **options)
    train(source, 20)
    start, other = twin(param), twin(param)
    target = (theirs if exporting else ours)([other])
    saved = source.torch_state_dict() if exporting else source.state_dict()
    target.load_state_dict(through_file(saved))
    if not exporting and options != {"lr": 0.1}:
        assert is_quantized(target, other) == (bits == 8)
    train(source, range(20, 25))
    train(target, range(20, 25))
    assert relative_error(other - start, param - start) < limit


def test_torchs_bfloat16_state_loads():
    param = parameter(5000, dtype=torch.bfloat16)
    source, target = torch.optim.AdamW([param]), optim.AdamW32bit([param])
    train(source, 3)
    target.load_state_dict(source.state_dict())
    assert_same(target.state[param]["exp_avg"], source.state[param]["exp_avg"].float())


@pytest.mark.parametrize("bits", [(8, 32), (32, 8)], ids=str)
def test_the_loading_optimizer_keeps_its_width(bits):
    param = parameter(5000)
    source, target = (optim.AdamW([param], optim_bits=width) for width in bits)
    train(source, 3)
    target.load_state_dict(source.state_dict())
    train(target, 1)
    assert is_quantized(target, param) == (bits[1] == 8)
    assert target.state[param]["step"] == 4


def test_only_optimizers_that_torch_has_export():
    with pytest.raises(NotImplementedError, match="torch has no Lion8bit"):
        optim.Lion8bit([parameter(3)]).torch_state_dict()


def state_of(cls, shapes=((5000,), (70, 70))):
    optimizer = cls([parameter(*shape) for shape in shapes], lr=0.5)
    train(optimizer, 1)
    return optimizer.state_dict()


def damaged(cls=optim.AdamW8bit, group=(), **entries):
    saved = state_of(cls)
    saved["state"][1].update(entries)
    saved["param_groups"][0].update(group)
    return saved


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda: {"weight": torch.ones(3)}, "needs a dict under 'state'"),
        (lambda: state_of(optim.AdamW8bit, [(5000,)]), r"\[1\] parameters"),
        (lambda: state_of(optim.AdamW8bit, [(5000,), (49, 100)]), "parameter 1.*shape"),
        (lambda: state_of(torch.optim.AdamW, [(5000,), (3,)]), "parameter 1.*shape"),
        (lambda: state_of(optim.LAMB8bit), "lack the options"),
        (lambda: state_of(torch.optim.RAdam), "lack the options amsgrad"),
        (lambda: state_of(torch.optim.SGD), "lack the options"),
        (lambda: damaged(format_version=torch.tensor(2)), "format version 2"),
        (lambda: damaged(format_version=None), "format_version"),
        (lambda: damaged(step=torch.tensor(-1)), "'step' must be"),
        (lambda: damaged(step=float("nan")), "'step' must be"),
        (lambda: damaged(exp_avg_sq_grids=None), "no tensor 'exp_avg_sq_grids'"),
        (lambda: damaged(exp_avg_codes=torch.zeros(70, 70)), "torch.int8"),
        (lambda: damaged(grad_norm_history=torch.zeros(5)), "grad_norm_history"),
        (lambda: damaged(group={"betas": (2, 3)}), "betas must be"),
        (lambda: damaged(torch.optim.AdamW, exp_avg_sq=-torch.ones(70, 70)), "negative"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(saved, message):
    optimizer = optim.AdamW8bit([parameter(5000), parameter(70, 70)])
    train(optimizer, 2)
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved())
    assert_same(optimizer.state_dict()["state"], before["state"])
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]


@pytest.mark.parametrize(("source", "target"), [(optim.AdamW, optim.Lion), (optim.SGD, optim.LARS)])
def test_a_family_with_the_same_slots_is_told_apart(source, target):
    with pytest.raises(ValueError, match="another optimizer's options"):
        target([parameter(5000), parameter(70, 70)]).load_state_dict(state_of(source))


@pytest.mark.parametrize("momenta", [(0, 0.9, 0.9), (0.9, 0, 0.9)], ids=str)
@pytest.mark.parametrize("cls", [optim.SGD8bit, optim.RMSprop8bit])
def test_resumes_when_momentum_has_just_been_switched(cls, momenta):
    straight = cls([param := parameter(5000)], momentum=momenta[0])
    train(straight, 3)
    straight.param_groups[0]["momentum"] = momenta[1]
    resumed = cls([other := twin(param)])
    resumed.load_state_dict(straight.state_dict())
    for optimizer in (straight, resumed):
        optimizer.param_groups[0]["momentum"] = momenta[2]
        train(optimizer, 3)
    assert_same(other, param)


def test_load_hooks_run():
    optimizer, seen = optim.AdamW8bit([parameter(5000), parameter(70, 70)]), []
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["inner"])
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict({"inner": state_of(optim.AdamW8bit)})
    assert seen == [2]


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("state_v*.safetensors")), ids=str
)
@pytest.mark.parametrize("variant", VARIANTS)
def test_frozen_samples_open_whole(kernels, variant, path):
    tensors = load_file(path)
    optimizer = frozen_sample.build(variant)
    optimizer.load_state_dict(frozen_sample.state_dict_in(path, variant))
    actual = frozen_sample.meaning_of(variant, optimizer)
    assert_same(
        actual, {key: tensors[key] for key in tensors if key.startswith(f"{variant}/value")}
    )
    train(optimizer, 1)
    assert [state["step"] for state in optimizer.state.values()] == [4] * 4
