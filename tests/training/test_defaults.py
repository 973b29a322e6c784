"""What a fine-tune does when no flag tells it to."""

import json
import os
import stat
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import bitlean
from bitlean.cli.main import main
from bitlean.encoder import Encoder
from bitlean.training import best_step, defaults, new_head
from bitlean.training.pretrained import Pretrained, narrowed
from bitlean.training.tasks.classification import Classification
from bitlean.training.tasks.task import Task
from tests.cli.test_commands import signal_at, weights
from tests.decoder.language_models import save_language_model
from tests.families import padded, random_model
from tests.helpers import assert_same
from tests.tiny_models import save_encoder, sentences

pytestmark = pytest.mark.filterwarnings("ignore::bitlean.training.ScoreWarning")

TEXTS = [text for text in dict.fromkeys(sentences(500, 6)) if text][:260]
ROWS = [{"text": text, "label": "yes" if "great" in text else "no"} for text in TEXTS]


def as_embedder(folder):
    """With the files by which sentence-transformers says that it takes the mean."""
    modules = [("Transformer", ""), ("Pooling", "1_Pooling")]
    listed = [{"type": f"sentence_transformers.models.{n}", "path": path} for n, path in modules]
    (folder / "modules.json").write_text(json.dumps(listed))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "mean"}')
    return folder


@pytest.fixture
def base(tmp_path):
    save_encoder(tmp_path / "base", num_hidden_layers=1, max_position_embeddings=10)
    return as_embedder(tmp_path / "base")


def settings_of(folder):
    return json.loads((folder / "bitlean_finetune.json").read_text())["settings"]


def write_rows(path, rows=ROWS):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "deberta-v2", "nomic_bert"])
def test_the_added_block_gives_the_mean_of_the_tokens(family, tmp_path):
    model, (ids, mask) = random_model(family, "ForSequenceClassification"), padded(9, 4)
    states = model.base_model(ids, mask).last_hidden_state
    means = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
    new_head.pool_as_trained(Pretrained(model, None, [], 0, as_embedder(tmp_path), "float32"))
    model.save_pretrained(tmp_path / "saved")
    again = transformers.AutoModel.from_pretrained(tmp_path / "saved")
    expected = torch.nn.functional.layer_norm(means, means.shape[1:])
    assert (again(ids, mask).last_hidden_state[:, 0] - expected).norm() < 0.02 * expected.norm()


def test_a_new_head_starts_as_a_logistic_regression_on_the_embeddings(base, tmp_path, monkeypatch):
    from sklearn.linear_model import LogisticRegression

    monkeypatch.setattr(new_head, "_DROPOUT_COST", 0)
    rows, out = ROWS[:200], tmp_path / "out"
    bitlean.finetune(base, rows, out, epochs=0.01, lr=1e-12, holdout=0, precision="fp32")
    vectors = Encoder.from_pretrained(base, None).embed(TEXTS, normalize=True)
    vectors -= vectors[:200].mean(0)
    vectors /= (vectors[:200] ** 2).sum(1).mean() ** 0.5
    theirs = LogisticRegression(C=1 / (Classification.penalty * 200), tol=1e-8)
    theirs.fit(vectors[:200], [row["label"] for row in rows])
    ours = transformers.pipeline("text-classification", out, top_k=None)(TEXTS)
    found = [next(one["score"] for one in scores if one["label"] == "yes") for scores in ours]
    assert abs(found - theirs.predict_proba(vectors)[:, 1]).mean() < 0.02


def test_held_out_rows_are_measured_and_then_trained_on(base, tmp_path, monkeypatch):
    prepared, prepare = [], Classification.prepare
    spy = lambda task, items: prepared.append(len(items)) or prepare(task, items)  # noqa: E731
    monkeypatch.setattr(Classification, "prepare", spy)
    results = bitlean.finetune(base, ROWS, tmp_path / "a")
    assert prepared == [260 - results["evaluated_rows"], 260] and results["accuracy"] > 0.9
    assert results["evaluated_on"] == "held-out rows, before they were trained on too"
    assert dict(results["steps"]["scores"])[results["steps"]["kept"]] == results["accuracy"]

    # The rows of --eval choose nothing, and those of --holdout are never trained on.
    bitlean.finetune(base, ROWS, tmp_path / "b", eval=[{"text": "so great", "label": "no"}])
    assert_same(weights(tmp_path / "b"), weights(tmp_path / "a"))
    prepared.clear()
    assert (
        bitlean.finetune(base, ROWS, tmp_path / "c", holdout=0.1)["evaluated_on"] == "held-out rows"
    )
    assert len(prepared) == 1


def test_a_trained_model_never_comes_back_worse(base, tmp_path, caplog, monkeypatch):
    first, second = tmp_path / "first", tmp_path / "second"
    bitlean.finetune(base, ROWS, first, epochs=4, lr=2e-3)
    loss = Classification.loss
    monkeypatch.setattr(Classification, "loss", lambda *given: -loss(*given))
    results = bitlean.finetune(first, ROWS, second, lr=0.01)
    assert results["steps"]["kept"] == 0 and "No step did better" in caplog.text
    assert_same(weights(second), weights(first))


@pytest.mark.parametrize(
    ("margin", "scores", "kept"),
    [(0, [5, 7, 6, 6], 1), (0, [5, 5, 4, 5], 3), (1.5, [5, 7, 6, 6], 3), (1.5, [7, 6, 5, 4], 1)],
)
def test_a_later_step_is_kept_unless_it_is_clearly_worse(margin, scores, kept, tmp_path):
    task = torch.nn.Linear(1, 1)
    task.decisive = ("accuracy",)
    best = best_step.BestStep(task, tmp_path)
    best.state = {"start": {"evaluated_rows": 50}, "margin": margin, "scores": []}
    for step, score in enumerate(scores):
        best._note(step, {"accuracy": score}, is_last=False)
    assert best.state["step"] == kept


@pytest.mark.sampled(2)
# At the higher rate it goes back to its start, and at the lower it goes on to a second round.
@pytest.mark.parametrize(("rate", "step"), [(0.02, 20), (0.02, 45), (1e-3, 45), (1e-3, 55)])
def test_a_resumed_run_keeps_its_settings_and_its_best_step(
    base, tmp_path, monkeypatch, rate, step
):
    monkeypatch.setattr(Task, "pace", defaults.Pace(epochs=2, rate=rate, batch_size=16))
    command = ["finetune", str(base), str(write_rows(tmp_path / "rows.jsonl")), "-o"]
    straight, out = tmp_path / "straight", tmp_path / "out"
    assert main([*command, str(straight)]) == 0
    with monkeypatch.context() as patch:
        signal_at(patch, step)
        assert main([*command, str(out)]) == 130
    monkeypatch.setattr(Task, "pace", defaults.Pace(epochs=9, rate=1e-3, batch_size=5))
    assert main([*command, str(out), "--resume"]) == 0
    assert_same(weights(out), weights(straight))
    assert settings_of(out) == settings_of(straight) and settings_of(out)["epochs"] == 3


def test_the_rules_follow_the_rows_and_the_weights(tmp_path):
    def derived(rows, size=0.05, **given):
        model = random_model("bert")
        for param in model.parameters():
            param.data.fill_(size)
        options = type("Options", (), dict.fromkeys(("epochs", "batch_size", "lr", "lora")) | given)
        defaults.fill_in(options, Task.pace, rows, model)
        return options.epochs, options.batch_size, options.lr

    assert [derived(rows)[:2] for rows in (32, 1000, 10**6)] == [(14, 16), (5, 16), (1, 32)]
    assert (derived(9)[2], derived(9, 0.5)[2], derived(9, lora=64)[2]) == (3.6e-4, 3.6e-3, 2.5e-4)
    assert derived(9, epochs=2, batch_size=3, lr=0.1) == (2, 3, 0.1)


def test_a_chat_model_shows_a_reply_and_keeps_its_dtype(tmp_path, capsys):
    save_language_model(base := tmp_path / "base")[0].bfloat16().save_pretrained(base)
    rows = [{"prompt": text, "completion": "so great"} for text in TEXTS[:20]]
    command = [
        "finetune",
        base,
        write_rows(tmp_path / "c.jsonl", rows),
        "-o",
        out := tmp_path / "o",
    ]
    mask = os.umask(0o027)
    try:
        assert main([*map(str, command), "--task", "causal-lm", "--lora", "8", "--lr", "0.02"]) == 0
    finally:
        os.umask(mask)
    lines = dict(
        line.split(":", 1) for line in capsys.readouterr().out.splitlines() if ": " in line
    )
    assert lines["wanted"].strip() == lines["after"].strip() != lines["before"].strip()
    assert "asked" not in (out / "bitlean_finetune.json").read_text()
    assert {tensor.dtype for tensor in load_file(out / "model.safetensors").values()} == {
        torch.bfloat16
    }
    assert transformers.AutoConfig.from_pretrained(out).dtype is torch.bfloat16
    assert {stat.S_IMODE(p.stat().st_mode) for p in out.rglob("*") if p.is_file()} == {0o640}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrowing_keeps_changes_that_are_too_small_for_the_dtype(dtype):
    model = random_model("bert").to(dtype).float()
    start = model.embeddings.position_embeddings.weight.data.clone()
    model.embeddings.position_embeddings.weight.data *= 1 + 1e-4
    untouched = model.pooler.dense.weight.data.clone()
    change = narrowed(model, dtype).embeddings.position_embeddings.weight.data.float() - start
    assert float((change * start).sum() / start.square().sum()) == pytest.approx(1e-4, rel=0.2)
    assert_same(model.pooler.dense.weight.data.float(), untouched)


def test_only_the_used_rows_of_the_table_move(base, tmp_path):
    rows = [{"text": "so great", "label": "yes"}, {"text": "so awful", "label": "no"}] * 4
    bitlean.finetune(base, rows, tmp_path / "out", epochs=3, holdout=0, weight_decay=0.5)
    key = "embeddings.word_embeddings.weight"
    has_moved = (weights(tmp_path / "out")[f"bert.{key}"] != weights(Path(base))[key]).any(1)
    assert has_moved.nonzero()[:, 0].tolist() == [2, 3, 4, 5, 10]


def test_few_rows_of_many_labels_are_classes(base, tmp_path):
    rows = [{"text": text, "label": f"intent {i % 27}"} for i, text in enumerate(TEXTS[:32])]
    assert len(bitlean.finetune(base, rows, tmp_path / "out", epochs=1)["per_class"]) == 27


def test_a_tagger_starts_from_a_classifier_without_its_pooling_block(base, tmp_path):
    bitlean.finetune(base, ROWS, tmp_path / "classifier", epochs=0.1)
    words = [text.split() for text in TEXTS]
    rows = [{"tokens": w, "tags": ["B-x" if x == "film" else "O" for x in w]} for w in words]
    assert bitlean.finetune(tmp_path / "classifier", rows, tmp_path / "t", epochs=1)["f1"] > 0.9
    assert transformers.AutoConfig.from_pretrained(tmp_path / "t").num_hidden_layers == 1


def test_an_adapter_leaves_the_pooling_block_alone(base, tmp_path):
    bitlean.finetune(base, ROWS, first := tmp_path / "first", epochs=0.1)
    bitlean.finetune(first, ROWS, second := tmp_path / "second", lora=2, eval=ROWS, holdout=0)
    adapted = load_file(second / "adapter/adapter_model.safetensors")
    assert {key.split("layer.")[1][0] for key in adapted if "layer." in key} == {"0"}
    rows = [{"tokens": ["a", "film"], "tags": ["O", "B-x"]}] * 4
    with pytest.raises(ValueError, match="leave out --lora"):
        bitlean.finetune(first, rows, tmp_path / "tagger", "tagging", lora=2)
