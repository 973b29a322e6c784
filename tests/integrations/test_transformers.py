import copy
import runpy

import pytest
import torch
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments

from bitlean.integrations import transformers as integration
from bitlean.integrations.transformers import make_optimizer
from tests.helpers import is_quantized, relative_error
from tests.tiny_models import tiny_config


@pytest.fixture
def arguments(tmp_path):
    return TrainingArguments(
        tmp_path,
        max_steps=8,
        learning_rate=3e-3,
        adam_beta1=0.8,
        adam_beta2=0.9,
        adam_epsilon=1e-5,
        weight_decay=5.0,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )


@pytest.mark.parametrize(("options", "limit"), [({}, 0.05), ({"min_8bit_size": 10**9}, 1e-3)])
def test_trains_as_trainers_own_adamw(arguments, options, limit):
    start = AutoModelForSequenceClassification.from_config(tiny_config())
    start.bert.pooler.dense.bias.requires_grad_(False)
    rows = [{"input_ids": torch.randint(4, 12, (6,)), "labels": i % 2} for i in range(32)]
    ours, theirs = copy.deepcopy(start), copy.deepcopy(start)
    optimizer = make_optimizer(ours, arguments, **options)
    Trainer(ours, arguments, train_dataset=rows, optimizers=(optimizer, None)).train()
    Trainer(theirs, arguments, train_dataset=rows).train()

    flat = [torch.nn.utils.parameters_to_vector(m.parameters()) for m in (start, ours, theirs)]
    assert relative_error(flat[1] - flat[0], flat[2] - flat[0]) < limit
    assert is_quantized(optimizer, ours.bert.pooler.dense.weight) == (not options)


def test_a_frozen_model_is_refused(arguments):
    with pytest.raises(ValueError, match="no trainable parameter"):
        make_optimizer(torch.nn.Linear(2, 2).requires_grad_(False), arguments)


@pytest.mark.parametrize("version", ["4.57.6", "5.5.0.dev0"])
def test_an_older_transformers_gets_a_warning(monkeypatch, version):
    monkeypatch.setattr("transformers.__version__", version)
    with pytest.warns(UserWarning, match=f"transformers {version} cannot .*>=5.6"):
        runpy.run_path(integration.__file__)
