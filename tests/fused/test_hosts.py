"""Other libraries' trainers take a fused model where they take a plain one, and get there too."""

import copy

import datasets
import peft
import pytest
import sentence_transformers as st
import torch
import transformers
import trl

import bitlean
from bitlean.fused import block
from tests.families import padded, random_model, save_family
from tests.fused.steps import (
    assert_near,
    batch,
    needs_kernels,
    no_fallback,
    overall_error,
    set_dropout,
    trainable,
)
from tests.helpers import assert_same
from tests.tiny_models import sentences

pytestmark = [needs_kernels, no_fallback]
TEXTS = [f"the {text}" for text in sentences(16, 12)]
QUIET = {"report_to": "none", "use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
STEPS = QUIET | {
    "max_steps": 3,
    "per_device_train_batch_size": 4,
    "optim": "sgd",
    "learning_rate": 0.05,
}


@pytest.fixture
def backward_passes(monkeypatch):
    calls, backward = [], block.BlockPass.backward
    monkeypatch.setattr(
        block.BlockPass, "backward", lambda *args: calls.append(1) or backward(*args)
    )
    return calls


def changes(model, train):
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    model = train(model)
    return {
        n: p.detach() - before.get(n, 0) for n, p in model.named_parameters() if p.requires_grad
    }


def assert_trains_alike(model, train, backward_passes):
    fused = bitlean.fuse(copy.deepcopy(model), "fp32")
    expected, found = changes(model, train), changes(fused, train)
    assert len(backward_passes) >= 6
    assert overall_error(found, expected) < 1e-3


def trainer_for(model, folder, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [{**tokenizer(text), "labels": len(text) % 2, "unused": 1} for text in TEXTS]
    arguments = transformers.TrainingArguments(folder / "run", **STEPS | options)
    return transformers.Trainer(
        model, arguments, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )


def test_trainer_with_accumulation_and_checkpointing(tmp_path, backward_passes):
    model = set_dropout(
        save_family(tmp_path, "bert", "ForSequenceClassification"), 0
    ).requires_grad_()

    def train(model):
        trainer_for(
            model, tmp_path, gradient_accumulation_steps=2, gradient_checkpointing=True
        ).train()
        return model

    assert_trains_alike(model, train, backward_passes)


def train_to_write(model, folder, labels, **options):
    """A batch for each row of labels."""
    rows = [{"input_ids": [4, 5, 6, 7, 8, 9], "labels": some} for some in labels]
    options = STEPS | {"per_device_train_batch_size": 1} | options
    arguments = transformers.TrainingArguments(folder, **options)
    transformers.Trainer(model, arguments, train_dataset=rows).train()


def test_trainer_with_noise_and_a_batch_without_labels(tmp_path, backward_passes):
    def train(model):
        labels = [[4, 5, 6, 7, 8, 9], [-100] * 6, [9, 8, 7, 6, 5, 4]]
        train_to_write(model, tmp_path, labels, neftune_noise_alpha=5)
        return model

    assert_trains_alike(trainable("llama", "ForCausalLM"), train, backward_passes)


def test_neftune_on_a_padded_batch_has_the_hosts_noise(tmp_path, backward_passes):
    model = set_dropout(save_family(tmp_path, "bert", "ForSequenceClassification"), 0)

    def train(model):
        trainer_for(model, tmp_path, neftune_noise_alpha=5).train()
        return model

    assert_trains_alike(model.requires_grad_(), train, backward_passes)


def test_only_two_rows_of_the_head_learn(tmp_path):
    """Under an optimizer that leaves a tensor's version alone."""
    model = trainable("llama", "ForCausalLM", vocab_size=2000).requires_grad_(False)
    is_new, losses = (torch.arange(2000) >= 1998)[:, None], []
    labels = [[1998, 1999] * 3]
    options = {"optim": "adamw_torch_fused", "max_steps": 30, "weight_decay": 0}
    for host in (copy.deepcopy(model), bitlean.fuse(model)):
        host.lm_head.weight.requires_grad_().register_hook(lambda grad: grad * is_new)
        train_to_write(host, tmp_path, labels, learning_rate=0.01, **options)
        losses.append(host(torch.arange(4, 10)[None], labels=torch.tensor(labels)).loss.item())
    assert losses[0] < 4
    assert losses[1] == pytest.approx(losses[0], rel=0.03)


def test_a_resumed_run_has_the_same_bits_and_what_is_saved_is_plain(tmp_path):
    model = bitlean.fuse(
        save_family(tmp_path, "distilbert", "ForSequenceClassification").requires_grad_()
    )
    resumed, saving = copy.deepcopy(model), {"save_strategy": "steps", "save_steps": 2}
    trainer_for(model, tmp_path, **saving).train()
    trainer_for(resumed, tmp_path, **saving).train(str(tmp_path / "run/checkpoint-2"))
    assert_same(resumed.state_dict(), model.state_dict())
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "run/checkpoint-3"
    )
    assert_same(dict(sorted(loaded.state_dict().items())), dict(sorted(model.state_dict().items())))
    assert "bitlean" not in (tmp_path / "run/checkpoint-3/config.json").read_text()


@pytest.mark.parametrize("packing", [False, True])
def test_sft_trainer_with_an_adapter_of_its_own(tmp_path, backward_passes, packing):
    model = save_family(tmp_path, "llama", "ForCausalLM")

    def train(model):
        transformers.set_seed(0)
        trainer = trl.SFTTrainer(
            model,
            trl.SFTConfig(
                str(tmp_path / "run"), bf16=False, padding_free=packing, max_length=None, **STEPS
            ),
            train_dataset=datasets.Dataset.from_dict({"text": TEXTS}),
            processing_class=transformers.AutoTokenizer.from_pretrained(tmp_path),
            peft_config=peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM"),
        )
        trainer.train()
        for name, param in trainer.model.named_parameters():
            param.requires_grad_("lora_B" in name)  # they start from zero, and so show the change
        return trainer.model

    assert_trains_alike(model, train, backward_passes)


def test_sentence_transformer_trainer(tmp_path, backward_passes):
    save_family(tmp_path, "mpnet")
    model = set_dropout(st.SentenceTransformer(str(tmp_path), device="cpu"), 0)
    pairs = datasets.Dataset.from_dict({"anchor": TEXTS, "positive": TEXTS[::-1]})

    def train(model):
        arguments = st.SentenceTransformerTrainingArguments(str(tmp_path / "run"), **STEPS)
        loss = st.sentence_transformer.losses.MultipleNegativesRankingLoss(model)
        st.SentenceTransformerTrainer(model, arguments, pairs, loss=loss).train()
        return model

    assert_trains_alike(model, train, backward_passes)


def test_a_cross_encoder(tmp_path):
    save_family(tmp_path, "modernbert", "ForSequenceClassification", num_labels=1)
    model, pairs = (
        st.CrossEncoder(str(tmp_path), device="cpu"),
        list(zip(TEXTS, TEXTS[::-1], strict=True)),
    )
    expected = model.predict(pairs)
    assert bitlean.fuse(model, "fp32").predict(pairs) == pytest.approx(expected, abs=1e-5)
    assert 0 < abs(bitlean.fuse(model).predict(pairs) - expected).max() < 0.02


def test_gradient_release():
    model, inputs, results = trainable("llama", "ForCausalLM"), batch(20), []
    for releases in (False, True):
        fused = bitlean.fuse(copy.deepcopy(model))
        optimizer = bitlean.optim.AdamW8bit(fused.parameters(), gradient_release=releases)
        for _ in range(3):
            optimizer.zero_grad()
            fused(**inputs, labels=inputs["input_ids"]).loss.backward()
            assert any(type(p.grad) is torch.Tensor for p in fused.parameters()) != releases
            optimizer.step()
        results.append(fused.state_dict())
    assert_near(results[1], results[0], 0)


@pytest.mark.parametrize("is_watched", [False, True])
def test_the_last_block_works_out_only_the_tokens_that_are_read(is_watched, monkeypatch):
    model = bitlean.fuse(random_model("roberta", "ForSequenceClassification"), "fp32")
    rows, forward = [], block.BlockPass.forward
    monkeypatch.setattr(
        block.BlockPass, "forward", lambda *given: rows.append(len(out := forward(*given))) or out
    )
    if is_watched:  # it gets all tokens' states
        model.classifier.register_forward_pre_hook(lambda *_: None)
    model(*padded(9, 4))
    assert rows == [13, 13 if is_watched else 2]
