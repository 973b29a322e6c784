"""Precisions, adapters, language models and several processes."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from bitlean.cli.main import main
from bitlean.data.messages import DataError
from bitlean.training.chat_template import ChatTemplate
from tests.cli.test_commands import ROWS, signal_at, weights
from tests.data.files import load
from tests.helpers import assert_same
from tests.tiny_models import save_tiny_model, tiny_config

TEMPLATE = (
    "{% for m in messages %}[CLS] {{ 'a' if m.role == 'user' else 'so' }} "
    "{{ m.content | trim }} [SEP] {% endfor %}"
)


def chat(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (config := tiny_config()).update({"hidden_size": 192, "intermediate_size": 192})
    save_tiny_model(folder / "bert", model=transformers.AutoModel.from_config(config))
    for kind in ("llama", "gpt2"):
        model = transformers.AutoModelForCausalLM.from_config(tiny_config(kind))
        save_tiny_model(folder / kind, "gpt2", model)
    (folder / "rows.csv").write_text("text,label\n" + "\n".join(map(",".join, ROWS)))
    (folder / "text.txt").write_text("the film was so great\n" * 100)
    chats = [{"messages": chat("film", "great")}, {"prompt": "book", "completion": "awful"}] * 20
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    return folder


@pytest.fixture
def command(files, tmp_path):
    def words(*flags, model="bert", data="rows.csv", out="out"):
        common = ["-o", tmp_path / out, "--lr", "2e-3", "--batch-size", 8, "--epochs", 2]
        return list(map(str, ["finetune", files / model, files / data, *common, *flags]))

    return words


def record(folder):
    return json.loads((folder / "bitlean_finetune.json").read_text())


def test_each_precision_gives_another_float_model(command, tmp_path):
    for name in ("int8", "bf16", "fp32"):
        assert main(command("--precision", name, out=name)) == 0
    found = [weights(tmp_path / name)["classifier.weight"] for name in ("int8", "bf16", "fp32")]
    assert len({tuple(weight.flatten().tolist()) for weight in found}) == 3
    assert {weight.dtype for weight in found} == {torch.float32}


def test_a_run_whose_record_has_no_precision_resumes_in_fp32(command, tmp_path, monkeypatch):
    main(command("--precision", "fp32", out="straight"))
    signal_at(monkeypatch, 3)
    assert main(command("--precision", "fp32")) == 130
    old = record(work := tmp_path / "out/unfinished-run")
    for name in ("task", "precision", "lora", "quant", "processes"):
        del old["settings"][name]
    (work / "bitlean_finetune.json").write_text(json.dumps(old))
    assert main(command("--resume", "--precision", "int8")) == 1
    assert main(command("--resume")) == 0
    assert_same(weights(tmp_path / "out"), weights(tmp_path / "straight"))


@pytest.mark.sampled(2, always={"quant": ["--quant", "nf4"]})
@pytest.mark.parametrize("quant", [[], ["--quant", "nf4"], ["--quant", "int8"]], ids=str)
def test_lora_learns_and_its_model_predicts(command, files, tmp_path, capsys, quant):
    assert main(command("--lora", 4, "--epochs", 15, *quant)) == 0
    assert "accuracy: 1.0000" in capsys.readouterr().out
    assert main(["predict", str(tmp_path / "out"), str(files / "rows.csv")]) == 0
    predicted = [json.loads(line)["label"] for line in capsys.readouterr().out.splitlines()]
    assert predicted == [label for _, label in ROWS]
    base = transformers.AutoModelForSequenceClassification.from_pretrained(files / "bert")
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "out/adapter").eval()
    assert adapted(torch.tensor([[2, 8, 6, 9, 4, 3]])).logits.argmax() == 1


@pytest.mark.sampled(2)
def test_qlora_resumes_to_the_same_bits(command, tmp_path, monkeypatch):
    flags = "--lora", 4, "--quant", "nf4"
    main(command(*flags, out="straight"))
    signal_at(monkeypatch, 7)
    assert main(command(*flags)) == 130
    assert main(command(*flags, "--resume", "--adapter-only")) == 0
    name = "adapter/adapter_model.safetensors"
    assert_same(load_file(tmp_path / "out" / name), load_file(tmp_path / "straight" / name))
    assert not (tmp_path / "out/model.safetensors").exists()
    assert main(command(*flags, "--resume")) == 1  # it cannot add the merged model
    labels = json.loads((tmp_path / "out/adapter/labels.json").read_text())
    load = peft.AutoPeftModelForSequenceClassification.from_pretrained
    assert load(tmp_path / "out/adapter", **labels).config.label2id == {"disliked": 0, "liked": 1}
    assert main(command("--overwrite")) == 0
    assert not (tmp_path / "out/adapter").exists()


def test_an_adapter_does_not_replace_its_own_base(command, files):
    assert main(command("--lora", 4, "--adapter-only", "--overwrite", out=files / "bert")) == 1
    assert (files / "bert/model.safetensors").exists()


@pytest.mark.parametrize(
    ("name", "records"),
    [
        ("a.txt", {"id": 1, "messages": chat("q", "a")}),
        ("a.jsonl", {"prompt": chat("q"), "completion": chat("q", "a")[1:]}),
        (
            "a.json",
            [{"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}],
        ),
    ],
)
def test_other_forms_of_a_chat(tmp_path, name, records):
    (path := tmp_path / name).write_text(
        json.dumps(records, indent=1 if name == "a.json" else None)
    )
    assert load(path, "causal-lm").train == [chat("q", "a")]


@pytest.mark.sampled(3, always={"model": "llama", "flags": ["--lora", 8, "--quant", "nf4"]})
@pytest.mark.parametrize("model", ["llama", "gpt2"])
@pytest.mark.parametrize("flags", [[], ["--lora", 8, "--quant", "nf4"]], ids=str)
def test_a_language_model_learns_text(command, tmp_path, capsys, model, flags):
    flags = "--task", "causal-lm", "--epochs", 12, "--lr", 0.01, *flags
    assert main(command(*flags, model=model, data="text.txt")) == 0
    perplexity = record(tmp_path / "out")["results"]["perplexity"]
    assert f"perplexity: {perplexity:.2f} on " in capsys.readouterr().out
    assert perplexity < 6
    generate = transformers.pipeline("text-generation", tmp_path / "out")
    (answer,) = generate("the film", max_new_tokens=3, do_sample=False, return_full_text=False)
    assert answer["generated_text"].split() == ["was", "so", "great"]


def test_a_language_model_learns_chats(command, tmp_path, capsys):
    flags = "--task", "causal-lm", "--epochs", 10, "--lr", 0.005
    assert main(command(*flags, model="llama", data="chats.jsonl")) == 0
    assert "no chat template" in capsys.readouterr().err
    generate = transformers.pipeline("text-generation", tmp_path / "out")
    for question, expected in (("film", "great"), ("book", "awful")):
        (answer,) = generate(chat(question), max_new_tokens=4, do_sample=False)
        assert answer["generated_text"][-1]["content"].strip() == expected


def test_only_the_assistants_words_and_their_end_are_learned(files):
    tokenizer = transformers.AutoTokenizer.from_pretrained(files / "llama", chat_template=TEMPLATE)
    messages = chat("great film", " great book ", "was", "so awful")
    _, labels = ChatTemplate(tokenizer, messages).tokens(messages)
    learned = [label for label in labels if label >= 0]
    assert tokenizer.decode(learned) == "great book [SEP] so awful [SEP]"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": [', "not one whole JSON"),
        ('{"question": "a"}', "write each line as"),
        ('{"text": 5}', "no text"),
        ('{"text": "\\ud800"}', "escape pair"),
        ('{"messages": [{"role": "robot", "content": "a"}]}', "the role 'robot'"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "says nothing"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (path := tmp_path / "bad.jsonl").write_text('{"text": "fine"}\n\n' + line)
    with pytest.raises(DataError, match=f"line 3: .*{message}"):
        load(path, "causal-lm")


@pytest.mark.parametrize(
    ("flags", "data", "message"),
    [
        (["--quant", "nf4"], "rows.csv", "add --lora"),
        (["--task", "causal-lm", "--label-column", "x"], "text.txt", "leave out --label-column"),
        (["--task", "causal-lm"], "text.txt", "is an encoder"),
    ],
)
def test_what_does_not_go_together(command, tmp_path, capsys, flags, data, message):
    assert main(command(*flags, data=data)) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
