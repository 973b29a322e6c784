import peft
import pytest
import torch
import transformers
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from bitlean.integrations.transformers import BitleanConfig, make_optimizer
from tests.tiny_models import save_tiny_model, tiny_config


@pytest.fixture
def parts(tmp_path):
    writer = transformers.AutoModelForCausalLM
    folder = save_tiny_model(tmp_path, "gpt2", writer.from_config(tiny_config("llama")))
    model = writer.from_pretrained(folder, quantization_config=BitleanConfig("nf4"))
    options = {"max_steps": 8, "learning_rate": 0.01, "logging_steps": 1, "save_strategy": "no"}
    args = SFTConfig(str(tmp_path / "run"), use_cpu=True, bf16=False, report_to="none", **options)
    return {
        "model": model,
        "args": args,
        "train_dataset": Dataset.from_dict({"text": ["the film was so great"] * 8}),
        "peft_config": peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    }


def test_an_optimizer_made_after_the_trainer_trains_its_adapter(parts):
    trainer = SFTTrainer(**parts)
    trainer.optimizer = optimizer = make_optimizer(trainer.model, trainer.args)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < losses[0] - 0.2
    assert set(optimizer.state) == {p for p in trainer.model.parameters() if p.requires_grad}


def test_an_optimizer_made_before_the_adapter_is_refused(parts):
    optimizer = make_optimizer(parts["model"], parts["args"])
    with pytest.raises(RuntimeError, match=r"lacks .*lora_A.*trainer\.optimizer = "):
        SFTTrainer(**parts, optimizers=(optimizer, None)).train()


def test_an_optimizer_of_frozen_parameters_is_refused(parts):
    optimizer = make_optimizer(model := torch.nn.Linear(2, 2), parts["args"])
    model.requires_grad_(False)
    with pytest.raises(RuntimeError, match="are frozen"):
        optimizer.step()
