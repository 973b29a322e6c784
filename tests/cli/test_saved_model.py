"""The folder as saved, in plain transformers, PEFT and `predict`, is what was trained."""

import copy
import itertools
import json
import math
import resource
import shutil
from contextlib import contextmanager

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import bitlean
from bitlean.cli.main import main
from bitlean.training.output_folder import OutputFolder
from bitlean.training.tasks.task import Task
from tests.cli.test_commands import signal_at, weights
from tests.helpers import assert_same
from tests.tiny_models import WORDS, save_tiny_model, sentences, tiny_config
from tests.training.test_chat_template import byte_tokenizer, chat

CLASSIFIER = transformers.AutoModelForSequenceClassification
WRITER = transformers.AutoModelForCausalLM
LORA, QLORA = ["--lora", 4], ["--lora", 4, "--quant", "nf4"]
FLAGS = [
    *(["--precision", name] for name in ("int8", "bf16", "fp32")),
    *(["--optimizer", "torch"], ["--max-length", 8], LORA, QLORA),
    *([*LORA, "--quant", "int8"], [*LORA, "--adapter-only"], [*QLORA, "--adapter-only"]),
]
# The labels follow a weak rule, so the accuracy stays one that another model would not have.
ROWS = [
    (text, "xyz"[(WORDS.index(text.split()[0]) + (index % 4 == 0)) % 3])
    for index, text in enumerate(dict.fromkeys(filter(None, sentences(90, 9))))
]
IDS = torch.tensor([[2, 8, 6, 9, 4, 3], [2, 5, 5, 7, 11, 3]])


@pytest.fixture
def finetune(tmp_path):
    (rows := tmp_path / "rows.csv").write_text("text,label\n" + "\n".join(map(",".join, ROWS)))

    def run(*flags, data=rows, out="out"):
        common = ["-o", tmp_path / out, "--lr", 0.003, "--epochs", 1, "--eval", data]
        return main(list(map(str, ["finetune", tmp_path / "base", data, *common, *flags])))

    return run


@pytest.fixture
def trained(monkeypatch):
    """Gets a copy of the model as training left it."""
    models, save = [], Task.save
    monkeypatch.setattr(
        Task, "save", lambda t, *to: (models.append(copy.deepcopy(t.model)), save(t, *to))
    )
    return models


def save_base(tmp_path, model_type, auto_class=transformers.AutoModel, **settings):
    (config := tiny_config(model_type)).update({"initializer_range": 0.1, **settings})
    torch.manual_seed(0)
    tokenizer_type = "gpt2" if model_type == "llama" else model_type
    return save_tiny_model(tmp_path / "base", tokenizer_type, auto_class.from_config(config))


def reloaded(tmp_path, auto_class, flags):
    if "--adapter-only" not in flags:
        return auto_class.from_pretrained(tmp_path / "out")
    labels = tmp_path / "out/adapter/labels.json"
    options = json.loads(labels.read_text()) if labels.exists() else {}
    base = auto_class.from_pretrained(tmp_path / "base", **options)
    base = bitlean.quantize(base, "nf4") if "--quant" in flags else base
    return peft.PeftModel.from_pretrained(base, tmp_path / "out/adapter")


def check_is_what_was_trained(saved, trained, tmp_path, flags):
    if "--quant" in flags and "--adapter-only" not in flags:  # on the original weights, then
        originals = load_file(tmp_path / "base/model.safetensors")
        for name, param in bitlean.dequantize(trained).named_parameters():
            if ".base_layer.weight" in name:
                key = name.replace(".base_layer", "")
                (original,) = (v for k, v in originals.items() if key.endswith(f".{k}"))
                param.data = original
    torch.testing.assert_close(saved(IDS).logits, trained.eval()(IDS).logits, atol=2e-5, rtol=0)


def results(tmp_path):
    return json.loads((tmp_path / "out/bitlean_finetune.json").read_text())["results"]


def name_of(value):
    return value if isinstance(value, str) else " ".join(map(str, value))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("model_type", "flags"),
    [
        *itertools.product(["bert"], FLAGS),
        *itertools.product(["roberta", "distilbert", "modernbert", "gpt2", "llama"], [QLORA]),
    ],
    ids=name_of,
)
def test_a_classifier(finetune, trained, tmp_path, capsys, model_type, flags):
    save_base(tmp_path, model_type)
    assert finetune(*flags) == 0
    saved = reloaded(tmp_path, CLASSIFIER, flags)
    check_is_what_was_trained(saved, trained[0], tmp_path, flags)

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    inputs = (tokenizer(text, truncation=True, return_tensors="pt") for text, _ in ROWS)
    scores = torch.cat([saved(**one).logits.softmax(-1) for one in inputs])
    found = ["xyz"[index] for index in scores.argmax(-1)]
    accuracy = sum(a == b for a, (_, b) in zip(found, ROWS, strict=True)) / len(ROWS)
    assert results(tmp_path)["accuracy"] == pytest.approx(accuracy)
    assert f"accuracy: {accuracy:.4f}" in capsys.readouterr().out

    if model_type in ("bert", "roberta") and "--adapter-only" not in flags:
        words = ["predict", tmp_path / "out", tmp_path / "rows.csv", "--quant", "none"]
        assert main(list(map(str, words))) == 0
        records = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        predicted = torch.tensor([[record["scores"][x] for x in "xyz"] for record in records])
        torch.testing.assert_close(predicted, scores, atol=1e-4, rtol=0)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("model_type", "flags"),
    [*itertools.product(["llama"], FLAGS), ("gpt2", QLORA)],
    ids=name_of,
)
def test_a_language_model(finetune, trained, tmp_path, model_type, flags):
    save_base(tmp_path, model_type, WRITER)
    (text := tmp_path / "text.txt").write_text("a book was awful")
    assert finetune("--task", "causal-lm", "--epochs", 4, *flags, data=text) == 0
    saved = reloaded(tmp_path, WRITER, flags)
    check_is_what_was_trained(saved, trained[0], tmp_path, flags)
    loss = saved(ids := torch.tensor([[11, 7, 9, 5, 3]]), labels=ids).loss.item()
    assert results(tmp_path)["perplexity"] == pytest.approx(math.exp(loss), 1e-5)
    assert saved.config.use_cache


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("auto_class", "is_tied", "flags"),
    [
        (CLASSIFIER, False, []),
        (CLASSIFIER, False, LORA),
        (WRITER, False, LORA),
        (WRITER, True, QLORA),
    ],
)
def test_the_table_grows_to_fit_the_tokenizer(
    finetune, trained, tmp_path, capsys, auto_class, is_tied, flags
):
    save_base(tmp_path, "llama", WRITER, vocab_size=9, tie_word_embeddings=is_tied)
    (text := tmp_path / "text.txt").write_text("a book was so awful")
    task = ["--task", "causal-lm", "--epochs", 3] if auto_class is WRITER else []
    assert finetune(*task, *flags, **{"data": text} if task else {}) == 0
    assert capsys.readouterr().err.count("3 more tokens than the embedding table") == 1
    saved = reloaded(tmp_path, auto_class, flags)
    check_is_what_was_trained(saved, trained[0], tmp_path, flags)
    assert saved.config.tie_word_embeddings == is_tied
    if task:
        adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out/adapter")
        torch.testing.assert_close(adapted(IDS).logits, saved(IDS).logits, atol=2e-5, rtol=0)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("special", "flags", "answer"),
    [
        (["<|im_end|>"], [], "Pong<|im_end|>"),
        (["<|im_end|>"], LORA, "Pong<|im_end|>"),
        ([], [], "Pong<|im_end|></s>"),
    ],
)
def test_generation_stops_where_training_did(finetune, tmp_path, special, flags, answer):
    template = "{% for m in messages %}{{ m.content }}<|im_end|>\n{% endfor %}"
    tokenizer = byte_tokenizer(template, special)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 64, "initializer_range": 0.2}
    base = save_base(tmp_path, "llama", WRITER, eos_token_id=tokenizer.eos_token_id, **sizes)
    tokenizer.save_pretrained(base)
    (data := tmp_path / "a.jsonl").write_text(json.dumps({"messages": chat("Ping", "Pong")}))
    assert finetune("--task", "causal-lm", "--epochs", 60, "--lr", 0.005, *flags, data=data) == 0
    prompt = tokenizer.apply_chat_template(chat("Ping"), return_tensors="pt")
    ids = WRITER.from_pretrained(tmp_path / "out").generate(**prompt, max_new_tokens=24)
    assert tokenizer.decode(ids[0, prompt.input_ids.shape[1] :]) == answer


def damage(path):
    content = bytearray(path.read_bytes())
    start = len(content) // 4
    content[start : start + 4096] = bytes(len(content[start : start + 4096]))
    path.write_bytes(content)


@pytest.mark.sampled(2, always={"version": 3})
@pytest.mark.parametrize("version", [1, 2, 3])
def test_only_a_whole_checkpoint_resumes(finetune, tmp_path, monkeypatch, capsys, version):
    save_base(tmp_path, "bert")
    finetune(out="straight")
    signal_at(monkeypatch, 2)
    assert finetune() == 130
    checkpoint = OutputFolder(tmp_path / "out").latest_checkpoint()
    paths = list(checkpoint.iterdir())
    record = checkpoint.with_name("bitlean_finetune.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": version}))
    if version == 1:
        (checkpoint / "checksums.json").unlink()
        paths = [checkpoint / name for name in ("optimizer.pt", "rng_state.pth")]
    for path, harm in itertools.product(paths, [damage, lambda path: path.unlink()]):
        shutil.copy(path, tmp_path / "whole")
        harm(path)
        assert finetune("--resume") == 1
        assert f"its {path.name} is " in capsys.readouterr().err
        shutil.copy(tmp_path / "whole", path)
    assert finetune("--resume") == 0
    assert_same(weights(tmp_path / "out"), weights(tmp_path / "straight"))
    assert OutputFolder(tmp_path / "out").earlier_version() == version


@contextmanager
def room_for(size):
    """A larger file fails to be written, as it would on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_is_one_line_with_the_files_name(finetune, tmp_path, capsys):
    def check(name, size, command):
        with room_for(size):
            assert command() == 1
        last = capsys.readouterr().err.splitlines()[-1]
        assert last.startswith(f"bitlean: error: cannot write {tmp_path / 'out'}")
        assert f"/{name}: " in last
        assert not (tmp_path / "out").exists()

    base = save_base(tmp_path, "bert")
    check("model.safetensors", 20_000, finetune)
    check("optimizer.pt", 180_000, lambda: finetune("--optimizer", "torch"))
    for layout, name in {"transformers": "model", "encoder": "encoder"}.items():
        words = ["convert", str(base), "-o", str(tmp_path / "out"), "--layout", layout]
        check(f"{name}.safetensors", 20_000, lambda words=words: main(words))
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(["long" * 50_000])
    tokenizer.save_pretrained(base)
    check("tokenizer.json", 180_000, finetune)


def test_an_adapter_is_not_taken_for_a_model(finetune, tmp_path, capsys):
    save_base(tmp_path, "bert")
    finetune(*LORA)
    adapter, other = str(tmp_path / "out/adapter"), ["-o", str(tmp_path / "other")]
    for words in (["convert", adapter], ["finetune", adapter, str(tmp_path / "rows.csv")]):
        assert main([*words, *other]) == 1
        assert f"give {tmp_path / 'out'}, which has the merged model" in capsys.readouterr().err
