"""The manual's examples run, page by page. Tiny models lie where its hub names point."""

import re
import shlex
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers

from bitlean.cli.main import main
from tests.processes import run_ranks
from tests.tiny_models import save_encoder, save_tiny_model, tiny_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples_of(page):
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            yield text
        elif language == "sh":
            commands = (shlex.split(line, comments=True) for line in text.splitlines())
            yield from (words[1:] for words in commands if words[0] == "bitlean")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    save_encoder(
        folder / "sentence-transformers/all-MiniLM-L6-v2",
        num_hidden_layers=1,
        intermediate_size=256,
    )
    save_encoder(folder / "dslim/bert-base-NER", "ForTokenClassification")
    (config := tiny_config("llama")).update({"max_position_embeddings": 64})
    save_tiny_model(
        folder / "HuggingFaceTB/SmolLM2-135M",
        "gpt2",
        transformers.AutoModelForCausalLM.from_config(config),
    )
    shutil.copytree(ROOT / "examples", folder / "examples")
    return folder


@pytest.mark.filterwarnings("ignore:.*a loss of its own", "ignore::bitlean.training.ScoreWarning")
@pytest.mark.parametrize("page", [p for p in PAGES if any(examples_of(p))], ids=lambda p: p.stem)
def test_examples(page, models, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(models, tmp_path / "work"))
    names = {}
    for example in examples_of(page):
        if isinstance(example, list):
            assert main(example) == 0, example
        elif example.startswith("# torchrun"):
            codes, errors = run_ranks(2, "-c", example)
            assert not any(codes), errors[0]
        elif "import paddle" not in example or find_spec("paddle"):
            exec(compile(example, page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-")
            for h in re.findall("^#+ (.*)", text, re.M)
        ]
        assert not anchor or anchor in headings, f"{target}#{anchor}"
