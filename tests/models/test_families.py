import json
import pickle

import numpy as np
import pytest
import torch
import transformers

from bitlean.encoder import Encoder
from bitlean.errors import CheckpointError
from bitlean.text.tokenizer import Sequence
from tests.families import DECODERS, FAMILIES, padded, save_family
from tests.helpers import (
    INSTRUCTION_SETS,
    KERNELS,
    SCHEMES,
    relative_error,
    use_kernels,
    use_threads,
)
from tests.rounding import engine_tolerance

LENGTHS = (1, 5, 33, 290)  # past every window, and past one tile of keys
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SETTINGS = [
    ("modernbert", {"norm_bias": True, "attention_bias": True, "mlp_bias": True}),
    ("modernbert", {"local_attention": 540, "intermediate_size": 77}),
    ("deberta-v2", {"position_biased_input": True, "type_vocab_size": 2}),
    ("deberta-v2", {"max_relative_positions": 40, "hidden_size": 42}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 10}),
    ("llama", {"is_causal": False}),
    *(
        ("llama", {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0} | more})
        for kind, more in {
            "linear": {"factor": 4.0},
            "dynamic": {"factor": 4.0},
            "llama3": LLAMA3 | {"original_max_position_embeddings": 64},
            "yarn": {"factor": 4.0, "original_max_position_embeddings": 155},
        }.items()
    ),
    ("qwen2", {"is_causal": False}),
    ("qwen2", {"use_sliding_window": False, "layer_types": None}),
    ("gemma3_text", {"use_bidirectional_attention": True}),
    ("gemma3_text", {"is_causal": False}),
]


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_family(folder, request.param)


def edit_config(folder, changes, removed=()):
    values = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in values.items() if k not in removed})
    )


def assert_same_states(folder, model, kernels, lengths=LENGTHS):
    ids, mask = padded(*lengths)
    expected = model(ids, attention_mask=mask)[0] * mask[..., None]
    for name in kernels:
        with use_kernels(name):
            states = Encoder.from_pretrained(folder, None)(ids, mask).last_hidden_state
        torch.testing.assert_close(
            states, expected, atol=1e-4, rtol=0, msg=lambda m, n=name: f"{n}: {m}"
        )


def test_float_matches_transformers(saved):
    assert_same_states(*saved, KERNELS)


def test_a_long_text_is_shared_among_threads(saved):
    with use_threads(2):
        assert_same_states(*saved, INSTRUCTION_SETS[-1:], lengths=(600, 590))


@pytest.mark.parametrize(("family", "settings"), SETTINGS, ids=str)
def test_settings_are_followed(tmp_path, family, settings):
    model = save_family(tmp_path, family, **settings)
    # Older transformers saves a bidirectional Gemma with another window than it had.
    model = type(model).from_pretrained(tmp_path).requires_grad_(False)
    assert_same_states(tmp_path, model, {KERNELS[0], KERNELS[-1]})


@pytest.mark.parametrize(
    ("family", "older"),
    [
        ("llama", {"rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        (
            "modernbert",
            {"global_rope_theta": 70.0, "local_rope_theta": 9.0, "global_attn_every_n_layers": 2},
        ),
        ("qwen2", {"rope_theta": 300.0, "max_window_layers": 1}),
        (
            "gemma3_text",
            {"rope_theta": 70.0, "rope_local_base_freq": 9.0, "sliding_window_pattern": 2}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
    ],
)
def test_configs_of_transformers_4(tmp_path, family, older):
    save_family(tmp_path, family)
    edit_config(tmp_path, older, removed=("rope_parameters", "layer_types"))
    model = transformers.AutoModel.from_pretrained(tmp_path).requires_grad_(False)
    assert_same_states(tmp_path, model, KERNELS[-1:])


def test_nomic_under_both_names(tmp_path):
    model = save_family(
        tmp_path, "nomic_bert", rope_parameters={"rope_type": "default", "rope_theta": 50.0}
    )
    model.save_pretrained(tmp_path, save_original_format=False)
    older = {"n_embd": 64, "n_head": 2, "n_layer": 2, "n_inner": 128, "rotary_emb_base": 50}
    newer = (
        "hidden_size",
        "num_attention_heads",
        "num_hidden_layers",
        "intermediate_size",
        "rope_parameters",
    )
    edit_config(tmp_path, older, removed=newer)
    assert_same_states(tmp_path, model, KERNELS[-1:])


HEADS = [
    (family, head, {})
    for family in FAMILIES
    for head in ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
    if family != "gemma3_text" or head == "ForSequenceClassification"
    if (family, head) != ("nomic_bert", "ForQuestionAnswering")
] + [
    (
        "modernbert",
        "ForSequenceClassification",
        {"classifier_pooling": "mean", "classifier_bias": True},
    )
]


@pytest.mark.parametrize(("family", "head", "settings"), HEADS, ids=str)
def test_task_heads(tmp_path, family, head, settings):
    labels = 2 if head == "ForQuestionAnswering" else 3
    model = save_family(tmp_path, family, head, num_labels=labels, **settings)
    ids, mask = padded(7, 19)
    ours, theirs = (
        Encoder.from_pretrained(tmp_path, None)(ids, mask),
        model(ids, attention_mask=mask),
    )
    for name in theirs.keys() & {"logits", "start_logits", "end_logits"}:
        kept = slice(None) if head == "ForSequenceClassification" else mask.bool()
        torch.testing.assert_close(getattr(ours, name)[kept], theirs[name][kept], atol=1e-4, rtol=0)


def test_a_decoder_classifies_by_its_last_token_that_is_no_padding(tmp_path):
    model = save_family(tmp_path, "qwen3", "ForSequenceClassification")
    ids = torch.tensor([[5, 6, 7, 1, 1], [5, 1, 7, 8, 9], [1, 1, 1, 1, 1]])
    logits = Encoder.from_pretrained(tmp_path, None)(ids).logits
    torch.testing.assert_close(logits, model(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_language_heads_and_their_saving(tmp_path, family, tied):
    head = "ForCausalLM" if family in DECODERS else "ForMaskedLM"
    model = save_family(tmp_path, family, head, tie_word_embeddings=tied)
    Encoder.from_pretrained(tmp_path, None).save_pretrained(tmp_path / "own")
    ids = [2, 5, 9, 4, 3]
    expected = model(torch.tensor([ids])).logits[0].numpy()
    ours = Encoder.from_pretrained(tmp_path / "own")._model
    states = ours.run(next(ours.batches([Sequence(ids, [0] * 5)])))
    np.testing.assert_allclose(ours.logits(states), expected, atol=1e-4)
    np.testing.assert_allclose(ours.logits(states, [7, 2]), expected[:, [7, 2]], atol=1e-4)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_runs_saves_and_pickles(saved, scheme, tmp_path):
    inputs = padded(3, 40)
    with use_kernels("reference"):
        expected = Encoder.from_pretrained(saved[0], scheme)(*inputs).last_hidden_state
    encoder = Encoder.from_pretrained(saved[0], scheme)
    states = encoder(*inputs).last_hidden_state
    gain = 4.4 if saved[1].config.model_type in DECODERS else 2.6
    assert relative_error(states, expected) < engine_tolerance(scheme, gain)
    encoder.save_pretrained(tmp_path)
    for copy in (Encoder.from_pretrained(tmp_path), pickle.loads(pickle.dumps(encoder))):
        assert torch.equal(copy(*inputs).last_hidden_state, states)


@pytest.mark.parametrize("pooling", ["mean", "cls", "lasttoken"])
def test_batch_mates_and_threads_change_no_bit(saved, pooling):
    model = Encoder.from_pretrained(saved[0])._model
    sequences = [
        Sequence(torch.randint(4, 12, (n,)).tolist(), [0] * n) for n in (600, 1, 590, 26, 7)
    ]
    with use_threads(2):
        together = model.run(next(model.batches(sequences)), (pooling,))
    with use_threads(1):
        alone = [model.run(next(model.batches([one])), (pooling,)) for one in sequences]
    np.testing.assert_array_equal(together, np.concatenate(alone))


@pytest.mark.parametrize("family", ["modernbert", "gemma3_text"])
def test_memory_is_linear_in_the_length(tmp_path, family):
    save_family(tmp_path, family, max_position_embeddings=8192)
    model, sizes = Encoder.from_pretrained(tmp_path)._model, []
    if not INSTRUCTION_SETS:
        pytest.skip("needs the native kernels")
    for length in (1024, 8192):
        model.run(next(model.batches([Sequence([5] * length, [0] * length)])), ("mean",))
        sizes.append(len(model.engine._workspaces[0]))
    assert sizes[0] < sizes[1] <= 8 * sizes[0]


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("bert", {"model_type": "t5"}, "'t5'"),
        ("distilbert", {"activation": "mish"}, "activation='mish'"),
        ("deberta-v2", {"conv_kernel_size": 3}, "conv_kernel_size"),
        ("deberta-v2", {"share_att_key": None}, "share_att_key"),
        ("deberta-v2", {"position_buckets": -1}, "position_buckets"),
        ("nomic_bert", {"moe_every_n_layers": 2}, "moe_every_n_layers"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen2", {"auto_map": {"AutoModel": "modeling.Model"}}, "auto_map"),
        ("qwen2", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("llama", {"num_key_value_heads": 3}, "key-value heads"),
        ("llama", {"head_dim": 15}, "even size"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ("modernbert", {"norm_eps": "small"}, "norm_eps"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, family, changes, named):
    save_family(tmp_path, family)
    edit_config(tmp_path, changes)
    with pytest.raises((NotImplementedError, CheckpointError), match=named):
        Encoder.from_pretrained(tmp_path)


def test_padding_at_the_left_is_followed_and_gaps_are_refused(tmp_path):
    model, encoder = save_family(tmp_path, "gemma3_text"), Encoder.from_pretrained(tmp_path, None)
    ids, mask = (part.flip(1) for part in padded(30, 14))
    expected = model(ids, attention_mask=mask)[0] * mask[..., None]
    torch.testing.assert_close(encoder(ids, mask).last_hidden_state, expected, atol=1e-4, rtol=0)
    mask[0, 5] = 0
    with pytest.raises(ValueError, match="pad only at the ends"):
        encoder(ids, mask)
