import json
from concurrent.futures import ThreadPoolExecutor

import cohere
import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from hypothesis import HealthCheck, settings

from bitlean.decoder import Decoder
from bitlean.encoder import Encoder
from tests.helpers import assert_same
from tests.tiny_models import sentences

TEXTS = [text for text in sentences(40) if text]
ASKED = [{"role": "user", "content": "the film"}]


@pytest.fixture(scope="module")
def local(folder):
    names = ("embedder", "reranker", "classifier", "splade")
    models = {name: Encoder.from_pretrained(folder / name) for name in names}
    return models | {"chat": Decoder.from_pretrained(folder / "chat")}


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def floats(values):
    return np.array(values, np.float32)


def test_openai_embeddings(client, local):
    assert [model.id for model in client.models.list()] == [*local]
    for options in ({}, {"encoding_format": "float"}, {"dimensions": 7}):
        reply = client.embeddings.create(model="embedder", input=[*TEXTS, ""], **options)
        expected = local["embedder"].embed(
            [*TEXTS, ""], normalize=True, dimensions=options.get("dimensions")
        )
        assert_same(floats([item.embedding for item in reply.data]), expected)
    assert reply.usage.total_tokens == sum(len(text.split()) + 2 for text in [*TEXTS, ""])
    with pytest.raises(openai.NotFoundError, match="no model of that name"):
        client.embeddings.create(model="/etc/passwd", input="a")


def test_bits_do_not_depend_on_the_load(server, local):
    def ask(index):
        texts, is_unit = (TEXTS * 9)[index : index + 1 + index**2 % 300], index % 3 > 0
        reply = server.post("/embed", json={"inputs": texts, "normalize": is_unit})
        assert_same(floats(reply.json()), local["embedder"].embed(texts, normalize=is_unit))

    with ThreadPoolExecutor(12) as pool:
        list(pool.map(ask, range(36)))
    assert "te_request_success_total" in server.get("/metrics").text


def test_langchain(server, local):
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    place = {"base_url": f"{server.url}/v1", "api_key": "none"}
    embeddings = OpenAIEmbeddings(model="embedder", check_embedding_ctx_length=False, **place)
    texts = (TEXTS * 30)[:1000]
    assert_same(
        floats(embeddings.embed_documents(texts)), local["embedder"].embed(texts, normalize=True)
    )
    with pytest.raises(openai.UnprocessableEntityError, match="check_embedding_ctx_length=False"):
        embeddings.client.create(model="embedder", input=[[5, 6]])  # as it sends by default
    chat, expected = (
        ChatOpenAI(model="chat", temperature=0, max_tokens=9, **place),
        local["chat"].chat(ASKED, max_new_tokens=9),
    )
    assert chat.invoke("the film").content == expected
    assert "".join(piece.content for piece in chat.stream("the film")) == expected


def test_chat(client, local):
    options = {
        "model": "chat",
        "messages": ASKED,
        "max_completion_tokens": 30,
        "seed": 4,
        "top_p": 0.9,
    }
    expected = [
        local["chat"].chat(ASKED, max_new_tokens=30, seed=seed, top_p=0.9) for seed in (4, 5)
    ]
    reply = client.chat.completions.create(n=2, **options)
    assert [choice.message.content for choice in reply.choices] == expected
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 60)
    *chunks, last = client.chat.completions.create(
        stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected[0]
    assert chunks[0].choices[0].delta.role == "assistant" and len({c.id for c in chunks}) == 1
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    assert (last.choices, last.usage.prompt_tokens) == ([], reply.usage.prompt_tokens)
    stopped = client.chat.completions.create(stop=expected[0][8:11], **options).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (
        expected[0].split(expected[0][8:11])[0],
        "stop",
    )


def test_completions(client, local):
    options = {"model": "chat", "temperature": 0}
    reply = client.completions.create(prompt=["the", "a film"], **options)
    assert [c.text for c in reply.choices] == local["chat"].generate(
        ["the", "a film"], max_new_tokens=16
    )
    pieces = client.completions.create(prompt=[9, 8], stream=True, **options)
    assert "".join(p.choices[0].text for p in pieces) == local["chat"].generate(
        [9, 8], max_new_tokens=16
    )
    ended = client.completions.create(prompt="the", logit_bias={"3": 100}, **options).choices[0]
    assert (ended.text, ended.finish_reason) == ("", "stop")
    assert client.completions.create(prompt="the", max_tokens=0, **options).choices[0].text == ""


def test_rerank(server, local):
    expected = local["reranker"].rerank("the film", TEXTS)
    pairs = [(one["index"], one["score"]) for one in expected]
    assert server.post("/rerank", json={"query": "the film", "texts": TEXTS}).json() == expected
    asked = {"query": "the film", "texts": TEXTS, "raw_scores": True, "return_text": True}
    best = server.post("/", json=asked).json()[0]
    assert 1 / (1 + np.exp(-best["score"])) == pytest.approx(pairs[0][1])
    assert best["text"] == TEXTS[pairs[0][0]]
    asked = {"query": "the film", "model": "reranker", "top_n": 3}
    second = cohere.ClientV2("none", base_url=server.url)
    assert [
        (r.index, r.relevance_score) for r in second.rerank(documents=TEXTS, **asked).results
    ] == pairs[:3]
    first = cohere.Client("none", base_url=server.url)
    found = first.rerank(documents=[{"text": t} for t in TEXTS], return_documents=True, **asked)
    assert found.results[0].document.text == best["text"]
    (cut,) = second.rerank(documents=["so great a book"], max_tokens_per_doc=2, **asked).results
    assert cut.relevance_score == local["reranker"].rerank("the film", ["so great"])[0]["score"]


def test_predict_and_sparse(server, local):
    def scores(inputs):
        return server.post("/predict", json={"inputs": inputs, "model": "classifier"}).json()

    def expected(item):
        ranked = sorted(
            local["classifier"].classify([item])[0]["scores"].items(), key=lambda p: -p[1]
        )
        return [{"label": label, "score": score} for label, score in ranked]

    assert scores("a book") == expected("a book")
    assert scores(["a", "book"]) == expected(("a", "book"))
    assert scores([["so"], ["a", "book"]]) == [expected("so"), expected(("a", "book"))]
    (found,) = server.post("/embed_sparse", json={"inputs": "a book"}).json()
    indices, values = local["splade"].embed_sparse("a book").values()
    assert found == [{"index": i, "value": v} for i, v in zip(indices, values, strict=True)]


def test_huggingface_hub(server, local, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    hub, vectors = (
        InferenceClient(server.url, token="none"),
        local["embedder"].embed(TEXTS[:3], normalize=True),
    )
    assert_same(hub.feature_extraction(TEXTS[0]), vectors[:1])
    assert hub.sentence_similarity(TEXTS[0], TEXTS[1:3]) == pytest.approx(
        vectors[1:] @ vectors[0], abs=1e-6
    )
    (label,) = hub.text_classification("a book")  # of the first model that has labels
    assert label.score == local["reranker"].classify("a book")["score"]
    hub = InferenceClient(base_url=server.url, token="none")
    pieces = hub.chat_completion(ASKED, model="chat", temperature=0, max_tokens=5, stream=True)
    assert "".join(p.choices[0].delta.content or "" for p in pieces) == local["chat"].chat(
        ASKED, max_new_tokens=5
    )


def test_truncation_tokens_and_info(server, local):
    def embedded(inputs, **options):
        return server.post("/embed", json={"inputs": inputs, **options})

    words = ["so"] * 30 + ["film"] * 30
    for direction, kept in (("Right", words[:40]), ("left", words[-40:])):
        reply = embedded(" ".join(words), truncation_direction=direction)
        assert (
            reply.json() == embedded(" ".join(kept)).json()
            and reply.headers["x-truncated"] == "true"
        )
    (tokens,) = server.post("/tokenize", json={"inputs": "é film"}).json()
    assert [token["special"] for token in tokens] == [True, False, False, True]
    assert tokens[2] == {"id": 6, "text": "film", "special": False, "start": 3, "stop": 7}
    assert embedded([token["id"] for token in tokens]).json() == embedded("é film").json()
    info = server.get("/info").json()
    assert (info["model_type"], info["max_input_length"]) == (
        {"embedding": {"pooling": "mean"}},
        42,
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/embed", b"{", 400, "must be JSON"),
        ("/embed", b'{"inputs": "\xff"}', 400, "UTF-8"),
        ("/embed", b'{"inputs": "\\ud800"}', 400, "JSON"),
        ("/embed", b'{"inputs": ' + b"[" * 10**5, 422, "nested over 200"),
        ("/embed", {"inputs": []}, 400, "Empty"),
        ("/embed", {"inputs": ["a", ""]}, 400, "Empty"),
        ("/embed", {"inputs": ["a", 1]}, 422, "inputs.1"),
        ("/embed", {"inputs": [2, 10**30]}, 422, "the model lacks"),
        ("/embed", {"inputs": ["a"] * 2049}, 422, "limit of 2,048"),
        ("/embed", {"inputs": "a " * 99, "truncate": False}, 422, "over 42 tokens"),
        ("/embed", {"inputs": "a", "dimensions": 65}, 422, "64 dimensions"),
        ("/embed", {"inputs": "a", "prompt_name": "x"}, 422, "prompt"),
        ("/embed", {"inputs": "a", "pooling": "cls"}, 422, "'pooling' is not supported"),
        ("/embed", {"inputs": "a", "model": "chat"}, 424, "chat can generate"),
        ("/predict", {"inputs": ["a", "b", "c"]}, 422, "one text or a pair"),
        ("/v2/rerank", {"query": "a", "documents": [{"title": "b"}]}, 422, "detail"),
        ("/v1/completions", {"prompt": [5] * 4000}, 422, "context_length_exceeded"),
        ("/v1/completions", {"prompt": "a", "logprobs": 0}, 422, "logprobs"),
        ("/v1/completions", {"prompt": "a", "logit_bias": {"999": 1}}, 422, "999"),
        ("/v1/completions", {"prompt": ["a", "b"], "n": 99}, 422, "limit of 128"),
        ("/v1/chat/completions", {"messages": ASKED, "tools": [{}]}, 422, "tools"),
        (
            "/v1/chat/completions",
            {"messages": ASKED, "response_format": {"type": "json_object"}},
            422,
            "response_format.type",
        ),
        ("/v1/nothing", {}, 404, "openapi.json"),
        ("/health", {}, 405, "openapi.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(server, path, body, status, message):
    reply = server.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    assert reply.status_code == status and message in reply.text and reply.json()


def test_no_request_of_the_document_is_a_500(server):
    import schemathesis
    from hypothesis import given

    config = schemathesis.Config.from_dict({"generation": {"mode": "all"}})
    schema, statuses = (
        schemathesis.openapi.from_dict(server.get("/openapi.json").json(), config=config),
        set(),
    )
    for path in (
        "/embed",
        "/",
        "/predict",
        "/tokenize",
        "/v2/rerank",
        "/v1/embeddings",
        "/v1/completions",
        "/v1/chat/completions",
    ):

        @settings(max_examples=20, suppress_health_check=list(HealthCheck))
        @given(case=schema[path]["POST"].as_strategy())
        def check(case):
            if isinstance(case.body, dict):  # or nearly all would be a 404, or take long
                case.body |= {"model": None} | ({"max_tokens": 3} if "compl" in case.path else {})
            reply = case.call(server.url)
            statuses.add(reply.status_code)
            assert reply.status_code < 500

        check()
    assert statuses >= {200, 422}
