"""The page, in Chromium at a phone's size, and by keyboard alone."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server.scripted import MARKUP

_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    if not (path := next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)):
        pytest.skip("there is no chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_FLAGS)


@pytest.fixture
def page(browser, agent):
    page, faults = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.on("pageerror", faults.append)
    page.on("request", lambda one: one.url.startswith(agent.url) or faults.append(one.url))
    page.goto(agent.url)
    expect(page.get_by_label("API key")).to_be_focused()
    enter(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("That key is wrong.")
    enter(page, "secret")
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert (page.title(), page.locator("main :is(img, b, i)").count(), faults) == ("bitlean", 0, [])
    page.close()


def enter(page, text):
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")


def result_of(page, model, *texts):
    """Fill in the fields of the model's form."""
    page.get_by_label("Model").first.select_option(model)
    page.get_by_label("Model").first.focus()
    for text in texts:
        page.keyboard.press("Tab")
        page.keyboard.insert_text(text)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    (result := page.locator("section:not([hidden]) .result > *")).wait_for()
    return result


def test_chat(page):
    turn = page.locator(".assistant").last
    enter(page, "Markup")
    expect(turn.locator("small")).to_have_text(re.compile(r"\d+ tokens, [\d.]+ tokens/s"))
    expect(turn.locator(".text")).to_have_text([MARKUP, MARKUP])
    with page.expect_request("**/completions") as asked:
        enter(page, "Endless")
    assert [one["content"] for one in asked.value.post_data_json["messages"]] == [
        "Markup",
        MARKUP,
        "Endless",
    ]
    page.wait_for_function("() => document.querySelector('#turns').textContent.includes('so so')")
    page.keyboard.press("Escape")
    expect(turn.locator("small")).to_have_text("Stopped")
    enter(page, "7" * 5000)
    expect(page.get_by_role("alert")).to_contain_text("shorten it")
    expect(page.get_by_label("Message", exact=True)).to_have_value("7" * 5000)
    page.get_by_role("button", name="New chat").press("Enter")
    expect(page.get_by_role("listitem")).to_have_count(0)


def test_the_encoders(page, agent):
    text = f"🙂 a great film {MARKUP} so awful"
    scores = agent.post("/predict", json={"inputs": text, "model": "classifier"}).json()
    rows = result_of(page, "classifier", text).locator("li")
    expect(rows).to_have_text([f"{one['label']}{one['score']:.3f}" for one in scores])
    entities = agent.post("/tag", json={"inputs": text}).json()
    marks = result_of(page, "tagger", text).locator("mark")
    expect(marks).to_have_text([f"{e['text']}{e['label']} {e['score']:.2f}" for e in entities])
    found = agent.post("/answer", json={"question": "so", "context": text}).json()
    assert entities and result_of(page, "answerer", "so", text).locator(
        "mark"
    ).inner_text().startswith(found["answer"])
    texts = ["a book", MARKUP, "the film"]
    ranked = agent.post("/rerank", json={"query": "the film", "texts": texts, "model": "reranker"})
    rows = result_of(page, "reranker", "the film", "\n\n".join(texts)).locator("li .text")
    expect(rows).to_have_text([texts[one["index"]] for one in ranked.json()])
    expect(result_of(page, "embedder", "the film", "").locator("li").first).to_have_text(
        "the film1.000"
    )
    expect(result_of(page, "splade", "so", "").locator("li")).to_have_count(3)
