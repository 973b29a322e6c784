"""Importance without data, and calibrating on what a fine-tune learned."""

import json

import numpy as np
import pytest
import torch
import transformers

import bitlean
from bitlean.checkpoints.opening import open_decoder
from bitlean.cli.main import main
from bitlean.convert import fitting
from bitlean.data import training_file
from bitlean.decoder import Decoder
from bitlean.engine.importance import importances
from bitlean.models.layout import entries_of
from tests.decoder.language_models import save_language_model


def linears(source):
    return [e for e in entries_of(source.spec) if e.module.role == "linear" and e.kind == "weight"]


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_guessed_importance_follows_the_true_inputs(family, tmp_path):
    model, _ = save_language_model(tmp_path, family)
    for name, param in model.named_parameters():  # so that channels differ in size
        if "proj" in name or "norm" in name:
            param.data *= torch.randn(len(param), *[1] * (param.ndim - 1)).mul(0.7).exp()
    model.save_pretrained(tmp_path)
    source, sizes = open_decoder(tmp_path), {}
    for entry in linears(source):
        model.model.get_submodule(entry.module.sources[0][0]).register_forward_pre_hook(
            lambda _, given, name=entry.name: sizes.update({name: given[0].square().mean((0, 1))})
        )
    model(torch.randint(5, 290, (64, 8)))
    for name, guessed in importances(source, "int4").items():
        logarithms = np.log([guessed[: len(sizes[name])], sizes[name].detach().numpy()])
        assert np.corrcoef(logarithms)[0, 1] > 0.7, name


def test_without_calibration_all_routes_round_alike(tmp_path):
    save_language_model(tmp_path / "m")
    ids, plain = torch.randint(5, 290, (2, 9)), ["--no-calibration", "--quant"]
    for output, quant in (("q", "int4"), ("q.gguf", "iq4_nl")):
        assert main(["convert", f"{tmp_path}/m", "-o", f"{tmp_path}/{output}", *plain, quant]) == 0
    at_load = Decoder.from_pretrained(tmp_path / "m", "int4")(ids).logits
    torch.testing.assert_close(Decoder.from_pretrained(tmp_path / "q")(ids).logits, at_load)
    key = "model.layers.0.mlp.down_proj.weight"
    folder, file = (open_decoder(tmp_path / n).tensors[key].read() for n in ("q", "q.gguf"))
    np.testing.assert_equal(file.parts, folder.parts)


@pytest.mark.filterwarnings("ignore::bitlean.training.ScoreWarning")
def test_a_fine_tune_is_calibrated_on_its_own_data(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("bitlean.convert.calibration_text.LENGTH", 48)
    save_language_model(base := tmp_path / "base", num_hidden_layers=1)
    chat = [{"role": "user", "content": "the film"}, {"role": "assistant", "content": "was great"}]
    (data := tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}))
    bitlean.finetune(base, data, tuned := tmp_path / "tuned", "causal-lm", 1, lora=2)
    assert str(tmp_path) not in json.dumps(
        json.loads((tuned / "bitlean_finetune.json").read_text())["training_file"]
    )
    seen, calibrated = [], fitting.calibrated
    monkeypatch.setattr(fitting, "calibrated", lambda *a: seen.extend(a[2]) or calibrated(*a))
    command = ["convert", tuned, "-o", tmp_path / "m.gguf", "--quant", "iq4_nl", "--overwrite"]
    command = list(map(str, command))
    assert main(command) == 0
    assert (
        transformers.AutoTokenizer.from_pretrained(tuned).apply_chat_template(chat).input_ids
        in seen
    )
    assert "chats.jsonl, which the model was trained on" in capsys.readouterr().err

    data.write_text(data.read_text().replace("great", "awful"))
    assert training_file.find(tuned) is None
    assert main(command) == 0
    assert "Its training file is not to be found" in capsys.readouterr().err
