import copy
import pickle

import pytest
import torch

import bitlean
from bitlean.fused import panels
from bitlean.fused.workspace import Buffers, Workspace
from bitlean.native.library import select_kernels
from tests.families import DECODERS, FAMILIES
from tests.fused.steps import (
    assert_near,
    batch,
    fused_copy,
    needs_kernels,
    no_fallback,
    overall_error,
    set_dropout,
    step,
    trainable,
    with_lora,
)
from tests.helpers import (
    INSTRUCTION_SETS,
    ROUND_INPUTS,
    SCHEMES,
    assert_same,
    use_kernels,
    use_threads,
)
from tests.rounding import engine_rounding

pytestmark = [needs_kernels, no_fallback]
LENGTHS = (1, 70, 33)


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_are_autograds(family):
    model, inputs = trainable(family), batch(*LENGTHS)
    expected, exact, rounded = step(model, inputs), fused_copy(model), fused_copy(model, "int8")
    for name in INSTRUCTION_SETS:
        with use_kernels(name):
            assert_near(step(exact, inputs), expected, 1e-4)
            gain = overall_error(step(rounded, inputs), expected) / engine_rounding("int8")
        assert 1 < gain < (7.2 if family in DECODERS else 4.2), name


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (
            "bert",
            {
                "hidden_size": 78,
                "num_attention_heads": 3,
                "intermediate_size": 131,
                "hidden_act": "relu",
            },
        ),
        ("bert", {"hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 1}),
        (
            "modernbert",
            {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "intermediate_size": 77},
        ),
        ("gemma3_text", {"use_bidirectional_attention": True, "head_dim": 10}),
    ],
    ids=str,
)
def test_odd_sizes_and_long_texts(family, settings):
    model, inputs = trainable(family, **settings), batch(290, 3)
    expected = step(model, inputs)
    assert_near(step(fused_copy(model), inputs), expected, 1e-4)
    assert overall_error(step(fused_copy(model, "int8"), inputs), expected) < 0.15


@pytest.mark.sampled(3)
@pytest.mark.parametrize("scheme", [None, *SCHEMES])
@pytest.mark.parametrize("family", ["deberta-v2", "qwen2"])
def test_lora_over_every_scheme(family, scheme):
    model = trainable(family, hidden_size=256)
    for weight in (p for p in model.parameters() if p.ndim == 2):
        weight.data *= 0.4
    inputs = batch(*LENGTHS)
    ours = with_lora(bitlean.quantize(model, scheme) if scheme else model)
    plain = bitlean.dequantize(copy.deepcopy(ours))
    for name, parameter in plain.named_parameters():
        parameter.requires_grad_("lora_" in name)
    expected = step(plain, inputs)
    assert all("lora_" in name for name in expected.keys() - {"result"})
    if scheme not in ROUND_INPUTS:
        assert_near(step(fused_copy(ours), inputs), expected, 1e-4)
    gain = 13 if family in DECODERS else 7  # of the worst tensor
    assert_near(step(fused_copy(ours, "int8"), inputs), expected, gain * engine_rounding("int8"))


def test_adapters_come_and_go_after_fusing():
    model, inputs = trainable("llama"), batch(9, 4)
    results = []
    for host in (copy.deepcopy(model), fused_copy(model)):
        torch.manual_seed(0)
        host = with_lora(host, target_modules=["v_proj", "up_proj"])
        host.add_adapter(
            "other",
            type(host.peft_config["default"])(
                r=2, target_modules=["v_proj"], init_lora_weights=False
            ),
        )
        host.base_model.set_adapter(["default", "other"])
        results.append(step(host, inputs))
        with host.disable_adapter(), torch.no_grad():
            results[-1]["without"] = host(**inputs)[0][0]
    assert_near(results[1], results[0], 1e-4)


@pytest.mark.parametrize(
    "family", ["bert", "distilbert", "mpnet", "deberta-v2", "modernbert", "nomic_bert", "qwen3"]
)
def test_backward_drops_what_forward_dropped(family):
    model = with_lora(trainable(family, attention_dropout=0.1), lora_dropout=0.2).requires_grad_()
    model, inputs = bitlean.fuse(set_dropout(model, 0.2), "fp32"), batch(40, 7)
    first = step(model, inputs)
    assert_same(step(model, inputs), first)
    assert overall_error(step(model, inputs, seed=1), first) > 0.1

    weights = torch.randn(first["result"].shape, generator=torch.Generator().manual_seed(1))
    grads = [(p, first[name]) for name, p in model.named_parameters() if name in first]
    norm, losses = torch.cat([grad.flatten() for _, grad in grads]).norm(), []
    for size in (1e-3, -2e-3):
        for param, grad in grads:
            param.data += size * grad / norm
        losses.append((step(model, inputs)["result"].double() * weights).sum())
    assert float(losses[0] - losses[1]) / 2e-3 == pytest.approx(float(norm), rel=3e-3)


@pytest.mark.parametrize(
    "place", ["attention.self.dropout", "attention.output.dropout", "output.dropout"]
)
def test_dropout_is_as_strong_as_the_hosts(place):
    model = trainable("bert", num_hidden_layers=1)
    inputs = {"input_ids": batch(24)["input_ids"].expand(300, -1)}
    model.get_submodule(f"encoder.layer.0.{place}").p = 0.3
    with torch.no_grad():
        theirs, ours = model(**inputs)[0], fused_copy(model)(**inputs)[0]
        assert float(ours.std(0).mean() / theirs.std(0).mean()) == pytest.approx(1, abs=0.02)
        assert (ours.mean(0) - theirs.mean(0)).norm() < 0.1 * theirs.std(0).norm()
        torch.testing.assert_close(
            fused_copy(model).eval()(**inputs)[0], model.eval()(**inputs)[0], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("family", ["bert", "gemma3_text"])
def test_threads_and_checkpointing_change_no_bit(family):
    model, inputs = bitlean.fuse(set_dropout(trainable(family), 0.1)), batch(*LENGTHS)
    layers = lambda grads: {n: v for n, v in grads.items() if "layer" in n}  # noqa: E731
    with use_threads(1):
        expected = layers(step(model, inputs))
    with use_threads(2):
        assert_same(layers(step(model, inputs)), expected)
        for reentrant in (False, True):
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            assert_same(layers(step(model, inputs)), expected)


def test_weights_are_rounded_once_for_each_change(monkeypatch):
    model, inputs, packed = bitlean.fuse(trainable("bert", num_hidden_layers=1)), batch(9, 4), []
    pack, optimizer = panels._pack, torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    monkeypatch.setattr(
        panels, "_pack", lambda *args, **options: packed.append(1) or pack(*args, **options)
    )
    weight = model.encoder.layer[0].output.dense.weight
    changes = [
        lambda: None,
        optimizer.step,
        lambda: weight.data.mul_(2),
        lambda: weight.data[1, 1].fill_(3),
        lambda: weight.detach().mul_(1),
    ]
    step(model, inputs)
    for change, count in zip(changes, (0, 8, 2, 2, 0), strict=True):
        change()
        packed.clear()
        found = step(model, inputs)
        assert len(packed) == count
        assert_same(found, step(pickle.loads(pickle.dumps(model)), inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_no_change_of_a_weight_goes_unseen(name, dtype):
    """Among them those that a plain sum would miss, and that of bytes which fill no word."""
    weight = torch.randn(1535, 383).to(dtype)
    with use_kernels(name):
        work = Workspace(select_kernels(), Buffers(), is_int8=True)
    marks = [panels._mark_of(work, weight)]
    with use_threads(1):
        assert panels._mark_of(work, weight.clone()) == marks[0]
    for row in [*range(0, 1534, 53), 1534]:
        for change in (
            lambda rows: rows[-1, -1].add_(1),
            lambda rows: rows[-1, 1:4:2].neg_(),
            lambda rows: rows.copy_(rows.roll(2)),
            lambda rows: rows.zero_(),
        ):
            change(weight[row : row + 1])
            marks.append(panels._mark_of(work, weight))
    assert len(set(marks)) == len(marks)


def test_a_teachers_pass_between_forward_and_backward():
    model, inputs = bitlean.fuse(trainable("bert")), batch(9, 4)
    teacher = {name: -param.detach() for name, param in model.named_parameters()}
    expected = step(model, inputs)

    def teach(_, __, output):
        handle.remove()
        with torch.no_grad():
            torch.func.functional_call(model, teacher, (), inputs)

    handle = model.register_forward_hook(teach)
    assert_same(step(model, inputs), expected)


def test_activations_are_kept_small():
    def saved_bytes(model):
        sizes = []
        parameters = {p.data_ptr() for p in model.parameters()}
        note = lambda t: sizes.append(t.nbytes * (t.data_ptr() not in parameters))  # noqa: E731
        with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
            model(**batch(200))
        return sum(sizes)

    model = trainable("llama", hidden_size=256, intermediate_size=768)
    assert saved_bytes(fused_copy(model, "int8")) < saved_bytes(model) / 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_weights_of_16_bits_and_autocast(dtype):
    model, inputs = trainable("qwen3").to(dtype), batch(*LENGTHS)
    expected = step(copy.deepcopy(model).float(), inputs)
    with torch.autocast("cpu", dtype):
        for precision, limit in (("fp32", 0.02), ("int8", 0.06)):
            found = step(fused_copy(model, precision), inputs)
            assert {grad.dtype for grad in found.values()} == {dtype} or found[
                "result"
            ].dtype is torch.float32
            assert overall_error(found, expected) < limit


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", DECODERS[::3])
def test_the_fused_head(family, tied, monkeypatch):
    monkeypatch.setattr("bitlean.fused.loss._LOGITS_AT_ONCE", 1)
    model, inputs = (
        trainable(family, "ForCausalLM", vocab_size=300, tie_word_embeddings=tied),
        batch(150, 90),
    )
    inputs["labels"] = torch.randint(300, (2, 150)).masked_fill(inputs["attention_mask"] == 0, -100)
    inputs["labels"][:, :20] = -100
    for more in ({}, {"num_items_in_batch": torch.tensor(500)}):
        expected = step(model, inputs | more)
        assert_near(step(fused_copy(model), inputs | more), expected, 1e-4)
    assert overall_error(step(fused := fused_copy(model, "int8"), inputs | more), expected) < 0.06
    assert fused(**inputs).logits is None
    assert fused.eval()(**inputs).logits.shape == (2, 150, 300)


@pytest.mark.parametrize("count", [None, 0, torch.tensor(0), 3], ids=repr)
def test_a_batch_without_labels_to_learn(count):
    model, inputs = trainable("llama", "ForCausalLM"), batch(5)
    inputs |= {"labels": torch.full((1, 5), -100), "num_items_in_batch": count}
    assert_same(step(fused_copy(model, "int8"), inputs), step(model, inputs))


def test_bad_labels():
    model, inputs = bitlean.fuse(trainable("llama", "ForCausalLM")), batch(5)
    with pytest.raises(IndexError, match="outside the model's 0 to 11"):
        model(**inputs, labels=torch.full((1, 5), 12))


@pytest.mark.parametrize(
    ("family", "inputs"),
    [
        (
            "llama",
            lambda: {
                "input_ids": batch(9)["input_ids"],
                "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2]]),
                "use_cache": False,
            },
        ),
        ("gemma3_text", lambda: {name: value.flip(1) for name, value in batch(30, 14).items()}),
        ("roberta", lambda: batch(9, 4) | {"token_type_ids": torch.randint(2, (2, 9))}),
        ("roberta", lambda: {"inputs_embeds": torch.randn(2, 9, 64)}),
        (
            "bert",
            lambda: batch(9, 4) | {"position_ids": torch.arange(3, 12)[None], "return_dict": False},
        ),
        (
            "bert",
            lambda: batch(9, 9) | {"attention_mask": torch.tensor([[1, 0, 1] * 3, [1] * 9]).bool()},
        ),
    ],
)
def test_other_inputs(family, inputs):
    model, inputs = trainable(family), inputs()
    assert_near(step(fused_copy(model), inputs), step(model, inputs), 1e-4)
