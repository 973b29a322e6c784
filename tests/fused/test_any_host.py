"""Made-up hosts, adapters, hooks, masks and arguments: in fp32, a fused model has the host's loss
and gradients. FUZZ_EXAMPLES sets the number of cases, and a case's number repeats it."""

import copy
import os
import random
import warnings

import peft
import pytest
import torch
from torch import nn

import bitlean
from bitlean.fused import block
from bitlean.integrations.fusing.patching import FuseWarning
from tests.families import DECODERS, FAMILIES
from tests.fused.steps import assert_near, needs_kernels, trainable, with_lora

pytestmark = needs_kernels
CASES = int(os.environ.get("FUZZ_EXAMPLES", 200))
HEADS = ["", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"]
PADDING_ID = 1


def some_host(draw):
    family = draw.choice([*FAMILIES, *DECODERS])
    heads = HEADS + (["ForCausalLM"] * 4 if family in DECODERS else ["ForMaskedLM"])
    lacking = {"gemma3_text": HEADS[2:], "nomic_bert": HEADS[3:]}.get(family, [])
    head = draw.choice([head for head in heads if head not in lacking])
    settings = {"tie_word_embeddings": draw.random() < 0.5}
    if family not in ("mpnet", "deberta-v2"):
        settings["attn_implementation"] = draw.choice(["eager", "sdpa"])
    if family in DECODERS:
        settings["use_cache"] = draw.random() < 0.5
    if family in ("llama", "qwen3", "gemma3_text", "modernbert"):
        settings["attention_bias"] = draw.random() < 0.3
    if family in ("llama", "qwen3") and draw.random() < 0.3:
        kind = draw.choice(["linear", "dynamic", "yarn"])
        settings["rope_parameters"] = {"rope_type": kind, "factor": 2.0, "rope_theta": 500.0}
    if family == "modernbert":
        settings["classifier_pooling"] = draw.choice(["cls", "mean"])
    return trainable(family, head, **settings), head


def one_of(draw, model, wanted=lambda name, module: True):
    """One of the modules that are wanted, or a stray one if there is none."""
    found = [module for name, module in model.named_modules() if wanted(name, module)]
    return draw.choice(found or [nn.Linear(1, 1)])


def is_norm(name, module):
    return type(module).__name__.endswith("Norm")


def is_attention(name, module):
    return type(module).__name__.endswith("Attention")


def by_shape(value):
    """Changes floats by their shape and their place, as NEFTune's noise does."""
    if isinstance(value, tuple) and value:
        return (by_shape(value[0]), *value[1:])
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 1):
        return value
    places = torch.arange(value.shape[-2])[:, None]
    return value * (1 + 1 / len(value) + places / len(places) / value.ndim)


def hook(draw, model):
    outside = draw.random() < 0.6  # of the layers, which have most of the modules
    module = one_of(draw, model, lambda name, _: ("layer" not in name) == outside)
    if draw.random() < 0.7:
        module.register_forward_hook(lambda _, __, output: by_shape(output))
    else:
        module.register_forward_pre_hook(lambda _, inputs: by_shape(inputs))


def hook_the_embeddings(draw, model):
    model.get_input_embeddings().register_forward_hook(lambda _, __, output: by_shape(output))


def hook_a_gradient(draw, model):
    if trained := [p for p in model.parameters() if p.requires_grad]:
        draw.choice(trained).register_hook(lambda grad: 3 * grad)


def hook_backward(draw, model):
    module = one_of(draw, model, lambda name, module: is_norm(name, module) or "embed" in name)
    module.register_full_backward_pre_hook(lambda _, grads: by_shape(grads))


def add_words(draw, model):
    model.resize_token_embeddings(20, mean_resizing=False)


def share_a_weight(draw, model):
    linears = [module for module in model.modules() if type(module) is nn.Linear]
    first = draw.choice(linears)
    draw.choice([m for m in linears if m.weight.shape == first.weight.shape]).weight = first.weight


def evaluate(draw, model):
    model.eval()


def wrap_a_forward(draw, model):
    module = one_of(draw, model, lambda name, _: name.count(".") < 3)
    forward = module.forward
    module.forward = lambda *args, **options: by_shape(forward(*args, **options))


def freeze(draw, model):
    for param in list(model.parameters())[:-1]:
        param.requires_grad_(param.requires_grad and draw.random() < 0.5)


def edit_a_weight(draw, model):
    draw.choice(list(model.parameters())).data[0] = 0.5


def checkpoint(draw, model):
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})


def set_an_epsilon(draw, model):
    norm = one_of(draw, model, is_norm)
    setattr(norm, "eps" if hasattr(norm, "eps") else "variance_epsilon", 0.1)


def set_attention(draw, model):
    module = one_of(draw, model, is_attention)
    name, value = draw.choice([("scaling", 0.5), ("is_causal", False), ("sliding_window", 3)])
    if hasattr(module, name):
        setattr(module, name, value)


def replace_an_activation(draw, model):
    names = ("act_fn", "intermediate_act_fn", "act", "activation")
    owner = one_of(draw, model, lambda _, module: any(name in module._modules for name in names))
    for name in owner._modules.keys() & names:
        setattr(owner, name, nn.Tanh())


def stretch_rope(draw, model):
    for name, buffer in model.named_buffers():
        if name.endswith("inv_freq"):
            buffer.mul_(0.5)


def count_words(draw, model):
    model.get_input_embeddings().scale_grad_by_freq = True


def change_the_config(draw, model):
    name, value = draw.choice(
        [
            ("sliding_window", 4),
            ("num_hidden_layers", 1),
            ("use_cache", False),
            ("is_causal", False),
        ]
    )
    if model.config.model_type in DECODERS:
        setattr(model.config, name, value)


def add_lora(draw, model):
    if hasattr(model, "peft_config"):
        return model
    linears = {n for n, m in model.named_modules() if type(m) is nn.Linear and "layer" in n}
    options = draw.choice(
        [
            {},
            {"use_rslora": True, "lora_alpha": 3},
            {"bias": "all"},
            {"use_dora": True},
            {"rank_pattern": {".*0.*": 3}},
            {"trainable_token_indices": [4, 5]},
        ]
    )
    model = with_lora(model, target_modules=draw.sample(sorted(linears), 4), **options)
    state = draw.choice(["one", "one", "two", "merged", "disabled"])
    if state == "two":
        targets = draw.sample(sorted(linears), 3)
        model.add_adapter(
            "b", peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        )
        model.base_model.set_adapter(["default", "b"])
    elif state == "merged":
        model.merge_adapter()
    elif state == "disabled":
        model.base_model.disable_adapter_layers()
    for name, param in model.named_parameters():
        if "norm" in name.lower():  # something must learn
            param.requires_grad_()
    return model


# None of these is a reason to leave the native block.
FOLLOWED = [hook_the_embeddings, hook_a_gradient, freeze, edit_a_weight, checkpoint, stretch_rope]
FOLLOWED += [count_words, share_a_weight]
OTHERS = [hook, hook, wrap_a_forward, set_an_epsilon, set_attention, replace_an_activation]
OTHERS += [hook_backward, add_words, evaluate, change_the_config, add_lora, add_lora, add_lora]


def some_mask(draw, rows, length):
    kind = draw.choice(["none", "right"] * 3 + ["full", "left", "holes", "empty row"])
    lengths = torch.tensor([length] + [draw.randint(1, length) for _ in range(rows - 1)])
    mask = torch.arange(length) < lengths[:, None]
    if kind in ("none", "full"):
        mask = torch.ones_like(mask)
    elif kind == "left":
        mask = mask.flip(1)
    elif kind == "empty row":
        mask[1:2] = False
    elif kind == "holes":
        mask[:, 1:] &= torch.rand(rows, length - 1) < 0.7
    return kind, mask


def some_labels(draw, head, mask):
    rows, length = mask.shape
    if head == "ForSequenceClassification":
        return {"labels": torch.randint(2, (rows,))}
    if head == "ForQuestionAnswering":
        first, last = torch.randint(length, (2, rows))
        return {"start_positions": first, "end_positions": last}
    labels = torch.randint(2 if head == "ForTokenClassification" else 12, mask.shape)
    kind = draw.choice(["tokens", "tokens", "tokens", "some", "all", "none"])
    is_learned = {"tokens": mask, "some": mask & (torch.rand(mask.shape) < 0.5)}.get(
        kind, torch.full_like(mask, kind == "all")
    )
    given = {"labels": labels.masked_fill(~is_learned, -100)}
    if head == "ForCausalLM":
        count = int(is_learned.sum())
        given |= draw.choice(
            [
                {},
                {"num_items_in_batch": torch.tensor(count)},
                {"num_items_in_batch": count + 5},
                {"shift_labels": given["labels"].clone()},
                {"labels": labels.masked_fill(~is_learned, 0), "ignore_index": 0},
            ]
        )
    return given


def some_inputs(draw, model, head):
    """With the mask, and whether there is nothing unusual about them."""
    rows, length, family = draw.randint(1, 3), draw.randint(2, 24), model.config.model_type
    kind, mask = some_mask(draw, rows, length)
    ids = torch.randint(4, 12, mask.shape).masked_fill(~mask, draw.choice([PADDING_ID] * 3 + [3]))
    inputs = {"input_ids": ids}
    if draw.random() < 0.15 and head != "ForSequenceClassification":
        inputs = {"inputs_embeds": torch.randn(rows, length, 64)}
    if kind != "none":
        inputs["attention_mask"] = mask.to(draw.choice([torch.long, torch.bool, torch.float32]))
    if family in ("bert", "roberta", "nomic_bert") and draw.random() < 0.3:
        inputs["token_type_ids"] = torch.randint(2, mask.shape)
    positions = draw.choice([None, None, None, "later", "texts", "texts"])
    if positions:
        places = torch.arange(length) + 3 if positions == "later" else torch.arange(length) % 5
        inputs["position_ids"] = places.expand(draw.choice([1, rows]), -1)
    more = draw.choice([{}] * 9 + [{"output_hidden_states": True}, {"return_dict": False}])
    if family in DECODERS:
        more = more | draw.choice([{}] * 6 + [{"use_cache": False}] * 2 + [{"is_causal": False}])
    if head:
        inputs |= some_labels(draw, head, mask)
    return inputs | more, mask, not more and positions != "texts" and kind in ("none", "full")


def outcome(model, head, inputs, mask):
    model.zero_grad()
    loss = model(**inputs)[0]
    if not head:
        weights = torch.randn(loss.shape, generator=torch.Generator().manual_seed(1))
        loss = (loss * weights)[mask].square().mean()
    if loss.requires_grad:
        loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return loss.detach(), grads


def changed(model, changes, fuses_at):
    """Each change draws from its own seed, so that both models get the same."""
    for index, (change, seed) in enumerate([*changes, (lambda *_: None, 0)]):
        if index == fuses_at:
            bitlean.fuse(model, "fp32")
        torch.manual_seed(seed)
        model = change(random.Random(seed), model) or model
    return model


@pytest.mark.parametrize("case", range(CASES))
def test_the_loss_and_the_gradients_are_the_hosts(case, monkeypatch):
    draw, passes, forward = random.Random(case), [], block.BlockPass.forward
    monkeypatch.setattr(
        block.BlockPass, "forward", lambda *args: passes.append(1) or forward(*args)
    )
    model, head = some_host(draw)
    inputs, mask, is_usual = some_inputs(draw, model, head)
    kinds = draw.choices(2 * FOLLOWED + OTHERS, k=draw.choice([0, 1, 1, 2, 3]))
    changes = [(kind, draw.getrandbits(32)) for kind in kinds]
    print(type(model).__name__, [kind.__name__ for kind in kinds], inputs)

    with warnings.catch_warnings(record=True, action="always") as caught:
        host = changed(copy.deepcopy(model), changes, None)
        expected_loss, expected = outcome(host, head, inputs, mask)
        fused = changed(model, changes, draw.randint(0, len(changes)))
        loss, found = outcome(fused, head, inputs, mask)

    told = [str(one.message) for one in caught if one.category is FuseWarning]
    assert passes or told
    if is_usual and set(kinds) <= set(FOLLOWED):
        assert not told
    torch.testing.assert_close(loss, expected_loss, rtol=1e-4, atol=1e-6, equal_nan=True)
    assert_near(found, expected, 2e-4)
