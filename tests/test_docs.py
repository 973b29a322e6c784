"""The manual's examples run, page by page. Tiny models lie where its hub names point."""

import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

import pytest
import transformers

from bitlean.cli.main import main
from bitlean.convert import calibration_text
from tests.decoder.language_models import save_language_model
from tests.processes import run_ranks, serving
from tests.tiny_models import save_encoder, save_tiny_model, tiny_config

ROOT = Path(__file__).parents[1]
_ADDRESS = "127.0.0.1:8000"
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples_of(page):
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            yield text
        elif language == "sh":
            commands = (shlex.split(line, comments=True) for line in text.splitlines())
            yield from (words for words in commands if words[0] in ("bitlean", "curl"))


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
    save_language_model(
        folder / "HuggingFaceTB/SmolLM2-135M-Instruct",
        num_hidden_layers=1,
        max_position_embeddings=512,
    )
    save_language_model(folder / "ibm-granite/granite-4.0-350m", max_position_embeddings=2000)
    shutil.copytree(ROOT / "examples", folder / "examples")
    return folder


@pytest.mark.filterwarnings("ignore:.*a loss of its own", "ignore::bitlean.training.ScoreWarning")
@pytest.mark.parametrize("page", [p for p in PAGES if any(examples_of(p))], ids=lambda p: p.stem)
def test_examples(page, models, tmp_path, monkeypatch, request):
    monkeypatch.chdir(shutil.copytree(models, tmp_path / "work"))
    monkeypatch.setattr(calibration_text, "LENGTH", 33)
    names, stack, address = {}, ExitStack(), _ADDRESS
    request.addfinalizer(stack.close)
    for example in examples_of(page):
        if example[:2] == ["bitlean", "serve"]:
            server = stack.enter_context(serving(*example[2:]))
            address = server.url.removeprefix("http://")
        elif example[0] == "curl":
            _, url, _, body = example
            assert server.post(url.removeprefix(_ADDRESS), content=body).status_code == 200
        elif isinstance(example, list):
            assert main(example[1:]) == 0, example
        elif example.startswith("# torchrun"):
            codes, errors = run_ranks(2, "-c", example)
            assert not any(codes), errors[0]
        elif "import paddle" not in example or find_spec("paddle"):
            exec(compile(example.replace(_ADDRESS, address), page.name, "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", h).lower().replace(" ", "-")
            for h in re.findall("^#+ (.*)", text, re.M)
        ]
        assert not anchor or anchor in headings, f"{target}#{anchor}"


def test_the_demos_last_step(models, tmp_path):
    save_encoder(tmp_path, "ForSequenceClassification")
    names = [
        tmp_path,
        "sentence-transformers/all-MiniLM-L6-v2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ]
    command = [sys.executable, "examples/serve_and_ask.py", *names]
    printed = subprocess.check_output(command, cwd=models, text=True)
    assert re.search(r"^label: .*LABEL_.*^vector: .*^reply: ", printed, re.M | re.S)
