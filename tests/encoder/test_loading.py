import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from bitlean.cli.main import main
from bitlean.encoder import Encoder, Mapping, QuantConfig
from bitlean.errors import CheckpointError
from bitlean.formats.quantized import Quantized
from tests.helpers import SCHEMES, TOLERANCES, assert_same, relative_error
from tests.tiny_models import save_encoder, sentences

HEADS = ["", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"]
IDS = torch.tensor([[2, 5, 3, 1, 1, 1, 1, 1, 1], [2, 4, 5, 6, 7, 8, 9, 10, 3]])
MASK = IDS != 1


def edit_config(folder, **changes):
    values = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in values.items() if v is not None})
    )


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta", "camembert"])
@pytest.mark.parametrize("head", HEADS)
def test_every_head_matches_transformers(tmp_path, model_type, head):
    expected = save_encoder(tmp_path, head, model_type, layer_norm_eps=1e-3)(IDS, MASK)
    output = Encoder.from_pretrained(tmp_path, quant=None)(IDS, MASK)
    for name in expected.keys() - {"pooler_output"}:
        rows = slice(None) if head == "ForSequenceClassification" else MASK
        torch.testing.assert_close(
            getattr(output, name)[rows], expected[name][rows], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_padding_on_either_side(tmp_path, model_type):
    model = save_encoder(tmp_path, "", model_type)
    encoder, ids = Encoder.from_pretrained(tmp_path, None), IDS.flip(1)
    states = encoder(ids.tolist(), (ids != 1).numpy()).last_hidden_state
    torch.testing.assert_close(
        states[ids != 1], model(ids, ids != 1)[0][ids != 1], atol=1e-4, rtol=0
    )
    long = torch.nn.functional.pad(IDS, (0, 119), value=1)
    assert_same(
        encoder(long, long != 1).last_hidden_state[0, :3], encoder(IDS[:1, :3]).last_hidden_state[0]
    )
    assert not encoder(IDS, torch.zeros_like(IDS)).last_hidden_state.any()
    assert encoder(IDS[:0]).last_hidden_state.shape == (0, 9, 64)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ([[[2, 12]]], ValueError, "token id 12 lies outside"),
        ([[[2, -1]]], ValueError, "token id -1"),
        ([[[2, 2**32 + 4]]], ValueError, "token id 4294967300"),
        ([[[2] * 43]], ValueError, "cut sequences to 42"),
        ([[[2]], None, [[2]]], ValueError, "token type 2"),
        ([[2, 3]], ValueError, "batch, length"),
        ([[[2, 3]], [[1]]], ValueError, "attention_mask must have the shape"),
        ([[[2, 3], [2]]], ValueError, "pad them"),
        ([["great"]], TypeError, "use embed"),
    ],
)
def test_bad_ids(tmp_path, inputs, error, message):
    save_encoder(tmp_path)
    with pytest.raises(error, match=message):
        Encoder.from_pretrained(tmp_path)(*inputs)


def test_old_names_shards_and_a_sparse_config(tmp_path):
    model = save_encoder(tmp_path, "ForMaskedLM")
    expected = model.bert(IDS)[0]
    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    old = {
        k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v.clone()
        for k, v in state.items()
    }
    safetensors.torch.save_file(old, tmp_path / "model.safetensors")
    edit_config(tmp_path, architectures=None, position_embedding_type=None, layer_norm_eps=None)
    model.save_pretrained(tmp_path / "shards", max_shard_size="50KB")
    for folder in (tmp_path, tmp_path / "shards"):
        states = Encoder.from_pretrained(folder, None)(IDS).last_hidden_state
        torch.testing.assert_close(states, expected, atol=1e-4, rtol=0)
    with pytest.raises(FileNotFoundError, match="has no tokenizer"):
        Encoder.from_pretrained(tmp_path / "shards").embed("great")


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (
            lambda f: (f / "model.safetensors").write_bytes(
                (f / "model.safetensors").read_bytes()[:-9]
            ),
            ValueError,
            r"model\.safetensors.*incomplete",
        ),
        (
            lambda f: (f / "model.safetensors").unlink(),
            FileNotFoundError,
            "no model.safetensors",
        ),
        (lambda f: (f / "config.json").write_text("{"), ValueError, r"config\.json"),
        (lambda f: (f / "tokenizer.json").write_text("{}"), ValueError, r"tokenizer\.json"),
        (lambda f: edit_config(f, vocab_size=13), ValueError, "word_embeddings.*calls for"),
        (lambda f: edit_config(f, num_hidden_layers=3), ValueError, r"lacks encoder\.layer\.2"),
        (lambda f: edit_config(f, hidden_size=2**30), ValueError, r"config\.json: hidden_size"),
        (lambda f: edit_config(f, hidden_act="mish"), NotImplementedError, "mish"),
        (
            lambda f: edit_config(f, architectures=["BertForTokenClassification"]),
            ValueError,
            "lacks classifier",
        ),
    ],
)
def test_a_damaged_folder_is_named(tmp_path, damage, error, message):
    save_encoder(tmp_path)
    damage(tmp_path)
    with pytest.raises(error, match=message):
        Encoder.from_pretrained(tmp_path)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("scheme", [*SCHEMES, None])
def test_a_saved_encoder_gives_the_same_bits(matrix_kernels, tmp_path, scheme):
    model = save_encoder(
        tmp_path / "float", "ForSequenceClassification", id2label={0: "no", 1: "yes"}
    )
    encoder, texts = Encoder.from_pretrained(tmp_path / "float", scheme), sentences(5)
    assert relative_error(encoder(IDS, MASK).logits, model(IDS, MASK).logits) < 2 * TOLERANCES.get(
        scheme, 1e-4
    )
    shutil.rmtree(tmp_path / "float")
    for _ in range(2):
        encoder.save_pretrained(tmp_path / "saved")
        again = Encoder.from_pretrained(tmp_path / "saved")
        assert (again.quant, again.labels) == (scheme, ["no", "yes"])
        assert again.classify(texts) == encoder.classify(texts)
        encoder = again


def test_saving_and_loading_refuse_what_would_lose_something(tmp_path):
    save_encoder(tmp_path / "float")
    encoder = Encoder.from_pretrained(tmp_path / "float", "nf4")
    with pytest.raises(FileExistsError, match="would be lost"):
        encoder.save_pretrained(tmp_path / "float")
    encoder.save_pretrained(tmp_path / "saved")
    for quant in ("int8", None):
        with pytest.raises(ValueError, match="was saved in nf4"):
            Encoder.from_pretrained(tmp_path / "saved", quant)


def test_a_folder_of_a_later_version_is_refused(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("encoder_v2"), tmp_path / "model")
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(text.replace('"version": 2', '"version": 3'))
    with pytest.raises(CheckpointError, match="upgrade bitlean"):
        Encoder.from_pretrained(folder)


@pytest.mark.parametrize("version", [1, 2])
def test_the_frozen_samples(matrix_kernels, version):
    folder = Path(__file__).with_name(f"encoder_v{version}")
    expected = json.loads((folder / "expected.json").read_text())
    predictions = Encoder.from_pretrained(folder).classify(list(expected))
    np.testing.assert_allclose(
        [p["scores"]["yes"] for p in predictions], list(expected.values()), atol=2e-3
    )


@pytest.mark.parametrize(
    ("algorithm", "scheme"),
    [
        ("W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN", "int8"),
        ("W8A16", "int8-weight"),
        ("W4A16", "nf4"),
        ("FP8", "fp8"),
    ],
)
def test_quant_config(tmp_path, algorithm, scheme):
    save_encoder(tmp_path)
    excluded = ["bert.layers.0.*", "*mlp.fc", "attention.output.dense"]
    encoder = Encoder.from_pretrained(tmp_path, QuantConfig(algorithm, exclude_modules=excluded))
    quantized = {
        n: w.layout for n, w in encoder._model.weights().items() if isinstance(w, Quantized)
    }
    assert quantized.keys() == {"blocks.1.qkv.weight", "blocks.1.down.weight"}
    assert {(f.scheme, getattr(f, "block", 128)) for f in quantized.values()} == {(scheme, 128)}
    with pytest.raises(ValueError, match="'mpl', which names no module"):
        Encoder.from_pretrained(tmp_path, QuantConfig(algorithm, exclude_modules=["mpl"]))


@pytest.mark.exhaustive
def test_transformers_is_imported_only_for_a_bare_vocabulary(tmp_path):
    save_encoder(tmp_path)
    program = (
        "import sys, bitlean.encoder as e; e.Encoder.from_pretrained(sys.argv[1]).embed('a'); "
        "assert 'transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    expected = Encoder.from_pretrained(tmp_path).embed("so great")
    vocabulary = json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"]
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).unlink()
    (tmp_path / "vocab.txt").write_text("\n".join(vocabulary))
    np.testing.assert_array_equal(Encoder.from_pretrained(tmp_path).embed("SO great"), expected)


def export(source, target, *options):
    return main(["convert", str(source), "-o", str(target), "--layout", "tensorrt-llm", *options])


def test_tensorrt_llms_layout(tmp_path):
    model = save_encoder(
        tmp_path / "hf", "ForSequenceClassification", "xlm-roberta", intermediate_size=256
    )
    assert export(tmp_path / "hf", tmp_path / "trt", "--tp", "2") == 0
    config = json.loads((tmp_path / "trt" / "config.json").read_text())
    assert (config["architecture"], config["dtype"]) == (
        "RobertaForSequenceClassification",
        "float16",
    )
    assert (config["mapping"]["tp_size"], config["is_roberta"]) == (2, True)
    second = safetensors.torch.load_file(tmp_path / "trt" / "rank1.safetensors")
    layer, embeddings = model.roberta.encoder.layer[1], model.roberta.embeddings
    qkv = [layer.attention.self.query, layer.attention.self.key, layer.attention.self.value]
    expected = {
        "bert.layers.1.attention.qkv.weight": torch.cat([part.weight[32:] for part in qkv]),
        "bert.layers.1.attention.qkv.bias": torch.cat([part.bias[32:] for part in qkv]),
        "bert.layers.1.attention.dense.weight": layer.attention.output.dense.weight[:, 32:],
        "bert.layers.1.attention.dense.bias": layer.attention.output.dense.bias,
        "bert.layers.1.mlp.fc.bias": layer.intermediate.dense.bias[128:],
        "bert.layers.1.mlp.proj.weight": layer.output.dense.weight[:, 128:],
        "bert.layers.1.input_layernorm.weight": layer.attention.output.LayerNorm.weight,
        "bert.layers.1.post_layernorm.bias": layer.output.LayerNorm.bias,
        "bert.embedding.token_embedding.weight": embeddings.token_type_embeddings.weight,
        "classifier.out_proj.weight": model.classifier.out_proj.weight,
    }
    for name, tensor in expected.items():
        assert_same(second[name], tensor.half())

    assert export(tmp_path / "hf", tmp_path / "exact", "--tp", "2", "--dtype", "float32") == 0
    ours, original = (Encoder.from_pretrained(tmp_path / name) for name in ("exact", "hf"))
    assert ours.classify(sentences(3)) == original.classify(sentences(3))


def test_sizes_that_do_not_divide_are_refused(tmp_path, capsys):
    save_encoder(tmp_path / "hf")
    assert export(tmp_path / "hf", tmp_path / "trt", "--tp", "3") == 1
    assert "3 does not divide num_attention_heads" in capsys.readouterr().err
    assert export(tmp_path / "hf", tmp_path / "trt", "--quant", "nf4") == 1
    assert not (tmp_path / "trt").exists()
    for mapping, error, message in [
        (Mapping(4, tp_size=4), ValueError, "does not divide"),
        (Mapping(2, pp_size=2), NotImplementedError, "tensor parallelism alone"),
        (Mapping(2, tp_size=2), RuntimeError, "torchrun"),
    ]:
        with pytest.raises(error, match=message):
            Encoder.from_pretrained(tmp_path / "hf", mapping=mapping)


def test_a_saved_folder_remembers_its_options(tmp_path):
    save_encoder(tmp_path / "float")
    quant = QuantConfig("W4A16", exclude_modules=["mlp.fc"])
    Encoder.from_pretrained(tmp_path / "float", quant, max_length=10).save_pretrained(
        tmp_path / "saved"
    )
    for given in ([], [quant], ["nf4"]):
        again = Encoder.from_pretrained(tmp_path / "saved", *given)
        assert (again.quant, again.config.quantization, again.max_length) == ("nf4", quant, 10)


def test_modernbert_is_rounded_only_when_asked(tmp_path):
    save_encoder(tmp_path / "float", model_type="modernbert")
    assert Encoder.from_pretrained(tmp_path / "float").quant is None
    Encoder.from_pretrained(tmp_path / "float", "int8").save_pretrained(tmp_path / "saved")
    assert Encoder.from_pretrained(tmp_path / "saved").quant == "int8"


def test_by_default_a_causal_model_keeps_its_qkv_in_float(tmp_path):
    save_encoder(tmp_path / "float", model_type="llama")
    (default := Encoder.from_pretrained(tmp_path / "float")).save_pretrained(tmp_path / "saved")
    named = Encoder.from_pretrained(tmp_path / "float", "int8")
    for encoder in (default, Encoder.from_pretrained(tmp_path / "saved"), named):
        weights = encoder.pipeline.model.weights()
        assert isinstance(weights["blocks.0.out.weight"], Quantized)
        assert isinstance(weights["blocks.0.qkv.weight"], Quantized) == (encoder is named)
