import copy

import peft
import pytest
import torch

from bitlean.decoder import Decoder
from bitlean.engine.language_model import Chunk
from tests.decoder.language_models import save_language_model
from tests.families import LANGUAGE_MODELS
from tests.helpers import INSTRUCTION_SETS, KERNELS, assert_same, relative_error, use_kernels

IDS = list(range(20, 90))


def save_adapter(model, folder, targets=None, **settings):
    layers = (name for name, one in model.model.named_modules() if type(one) is torch.nn.Linear)
    config = peft.LoraConfig(
        target_modules=targets or [*layers], init_lora_weights=False, **settings
    )
    adapted = peft.get_peft_model(copy.deepcopy(model), config).eval().requires_grad_(False)
    adapted.peft_config["default"].base_model_name_or_path = str(folder.with_name("base"))
    adapted.save_pretrained(folder)
    return adapted


def logits(decoder, numbers):
    """Of sequences in one batch, after a prompt and then after a step."""
    model = decoder.generator.model
    memories = [model.memories.new(0, number) for number in numbers]
    steps = [model.step([Chunk(ids, one) for one in memories]) for ids in (IDS[:-1], IDS[-1:])]
    return torch.stack([*map(torch.from_numpy, steps)], 1)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("family", LANGUAGE_MODELS)
def test_each_sequence_of_a_batch_gets_its_own_adapters_logits(family, tmp_path):
    model, _ = save_language_model(tmp_path / "base", family)
    last = [name for name, one in model.model.named_modules() if type(one) is torch.nn.Linear][2]
    models = [
        model,
        save_adapter(model, tmp_path / "a", r=5, lora_alpha=3),
        save_adapter(model, tmp_path / "b", [last], r=33, use_rslora=True),
    ]
    expected = [one(torch.tensor([IDS])).logits[0, -2:] for one in models]
    assert min(relative_error(one, expected[0]) for one in expected[1:]) > 1e-3
    for name in KERNELS:
        with use_kernels(name):
            adapters = {name: tmp_path / name for name in "ab"}
            decoder = Decoder.from_pretrained(tmp_path / "base", None, adapters=adapters)
            for number, found in zip(
                numbers := [1, 0, 2, 1], logits(decoder, numbers), strict=True
            ):
                assert relative_error(found, expected[number]) < 3e-5, (name, number)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    model, _ = save_language_model(folder / "base")
    save_adapter(model, folder / "a", r=4)
    save_adapter(model, folder / "head", ["q_proj", "lm_head"])
    save_adapter(model, folder / "dora", use_dora=True)
    save_adapter(save_language_model(folder / "other", hidden_size=96)[0], folder / "wider")
    return folder


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_bits_ignore_the_neighbours_adapters(folder, scheme, name):
    with use_kernels(name):
        decoder = Decoder.from_pretrained(folder / "base", scheme, adapters={"a": folder / "a"})
        assert_same(logits(decoder, [0, 1]), torch.cat([logits(decoder, [n]) for n in (0, 1)]))


def test_by_name_and_with_no_prefix_shared(folder):
    decoder = Decoder.from_pretrained(folder / "base", None, adapters={"a": folder / "a"})
    merged, options = Decoder.from_pretrained(folder / "a", None), {"max_new_tokens": 12}
    assert decoder.generate(IDS, **options) != merged.generate(IDS, **options)
    assert decoder.generate(IDS, adapter="a", **options) == merged.generate(IDS, **options)
    assert decoder.score(IDS, [[5]], adapter="a") == pytest.approx(
        merged.score(IDS, [[5]]), abs=1e-4
    )
    with pytest.raises(ValueError, match=r"no adapter called 'b'\. There are: a"):
        decoder.generate(IDS, adapter="b")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("head", "lm_head.*of its own"),
        ("dora", "use_dora"),
        ("wider", "does not fit"),
        ("base", "no adapter_config"),
    ],
)
def test_what_cannot_run_beside_its_base_is_named(folder, name, message):
    with pytest.raises((ValueError, NotImplementedError, FileNotFoundError), match=message):
        Decoder.from_pretrained(folder / "base", adapters={"a": folder / name})
