"""Importance without data, distilled scales, and calibrating on what a fine-tune learned."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers

import bitlean
from bitlean.checkpoints.decoding import as_array
from bitlean.checkpoints.opening import open_decoder
from bitlean.checkpoints.rounding import quantized
from bitlean.cli.main import main
from bitlean.convert import distillation, fitting
from bitlean.data import training_file
from bitlean.decoder import Decoder
from bitlean.engine.floats import floats_of
from bitlean.engine.importance import importances
from bitlean.models.layout import entries_of
from bitlean.native.library import kernels_in_use
from tests.decoder.language_models import STORABLE, save_language_model
from tests.families import DECODERS


def linears(source):
    return [e for e in entries_of(source.spec) if e.module.role == "linear" and e.kind == "weight"]


def rounded(source):
    return {
        e.name: [quantized(floats_of(source, e, [piece]), "int4") for piece in source.pieces(e)]
        for e in linears(source)
    }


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


@pytest.mark.parametrize("family", [*DECODERS, "granite", "phi3"])
def test_the_scales_have_the_gradient_of_autograd(family, tmp_path):
    model, _ = save_language_model(tmp_path, family)
    source, ids = open_decoder(tmp_path), torch.randint(5, 290, (3, 40))
    theirs, matrices = model(ids).logits.flatten(0, 1).log_softmax(1), rounded(source)
    distiller = distillation.Distiller(source, matrices, kernels_in_use())
    found = distiller.set_gradients(ids.tolist())

    weights = {}
    for entry in linears(source):
        for part, name in enumerate(entry.module.sources[0]):
            weights[entry.name, part] = weight = model.model.get_submodule(name).weight
            weight.requires_grad_().data = torch.from_numpy(as_array(matrices[entry.name][part]))
    each = (theirs.exp() * (theirs - model(ids).logits.flatten(0, 1).log_softmax(1))).sum(1)
    (0.1 * torch.log1p(each / 0.1)).mean().backward()
    assert found == pytest.approx(each.mean().item(), rel=0.1)
    for (name, part), weight in weights.items():
        terms = torch.nn.functional.pad(weight.grad * weight.data, (0, -weight.shape[1] % 32))
        expected = terms.unflatten(1, (-1, 32)).sum(2)
        strips = distiller.scales[name][part].change.grad
        error = strips.mT.flatten(0, 1)[: len(expected)] - expected
        assert error.norm() < 0.35 * expected.norm(), name


def test_distilling_brings_the_model_nearer(tmp_path, monkeypatch):
    monkeypatch.setattr(distillation, "_RATE", 5e-3)
    save_language_model(tmp_path)
    matrices = rounded(source := open_decoder(tmp_path))
    codes = matrices["blocks.0.down.weight"][0].parts["codes"].copy()
    distiller = distillation.Distiller(source, matrices, kernels_in_use())
    first, *_, last = distiller.train([torch.randint(5, 290, (4, 32)).tolist()] * 20)
    assert last < first / 2
    np.testing.assert_equal(matrices["blocks.0.down.weight"][0].parts["codes"], codes)


def test_scales_that_got_worse_are_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(distillation, "_RATE", 0.5)
    monkeypatch.setattr(fitting, "STEP_TOKENS", 64)
    monkeypatch.setattr("bitlean.convert.calibration_text.LENGTH", 32)
    save_language_model(tmp_path, num_hidden_layers=1)
    kept, calibrated = [], fitting.calibrated
    monkeypatch.setattr(
        fitting, "calibrated", lambda *a: kept.append(copy.deepcopy(m := calibrated(*a))) or m
    )
    spoiled = fitting.fit(open_decoder(tmp_path), "int4", [], 1, 3)
    np.testing.assert_equal(*(m["blocks.0.down.weight"][0].parts for m in (*kept, spoiled)))


def test_only_plain_blocks_are_distilled(tmp_path, capsys):
    save_language_model(tmp_path, "lfm2", **STORABLE["lfm2"])
    command = ["convert", tmp_path, "-o", tmp_path / "m.gguf", "--quant", "q4_0"]
    assert main([*map(str, command), "--distill-steps", "2"]) == 1
    assert "leave out --distill-steps" in capsys.readouterr().err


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
    command = [*map(str, command), "--distill-steps", "1"]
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
