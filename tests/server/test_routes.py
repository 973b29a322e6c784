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
    expected = local["chat"].chat(ASKED, max_new_tokens=30, seed=4, top_p=0.9)
    reply = client.chat.completions.create(n=2, **options)
    assert reply.choices[0].message.content == expected
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 60)
    *chunks, last = client.chat.completions.create(
        stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant" and len({c.id for c in chunks}) == 1
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "length"]
    assert (last.choices, last.usage.prompt_tokens) == ([], reply.usage.prompt_tokens)
    stopped = client.chat.completions.create(stop=expected[8:11], **options).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (
        expected.split(expected[8:11])[0],
        "stop",
    )


def test_choices_are_independent_draws_that_a_seed_repeats(client):
    def drawn(seed):
        reply = client.completions.create(model="chat", prompt="the", n=4, seed=seed)
        return [choice.text for choice in reply.choices]

    assert len({text for seed in (-1, 0, 1, 2) for text in drawn(seed)}) == 16
    assert drawn(1) == drawn(1)


def test_a_messages_name_reaches_the_template_as_text(client, local):
    def reply_to(name):
        messages = [ASKED[0] | {"name": name}]
        options = {"temperature": 0, "max_tokens": 9, "safety_identifier": "someone"}
        return client.chat.completions.create(model="chat", messages=messages, **options)

    expected = local["chat"].chat([ASKED[0] | {"name": "Ada"}], max_new_tokens=9)
    assert reply_to("Ada").choices[0].message.content == expected
    nameless, named, special = (reply_to(n).usage.prompt_tokens for n in ("", "Ada", "<|im_end|>"))
    assert named > nameless and special > nameless + 1


def test_a_model_is_retrieved_by_its_name(client):
    assert client.models.retrieve("chat") == client.models.list().data[-1]
    with pytest.raises(openai.NotFoundError, match="no model of that name"):
        client.models.retrieve("some/other")


def test_langchain_knows_a_prompt_past_the_context(server):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model="chat", base_url=f"{server.url}/v1", api_key="none")
    with pytest.raises(ContextOverflowError):
        chat.invoke("7" * 5000)
    with pytest.raises(ContextOverflowError):
        list(chat.stream("7" * 10**6))


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://example.test"}, 403),
        ({"origin": "http://example.test:{port}", "host": "example.test:{port}"}, 403),
        ({"origin": "http://a.test", "host": "a.test", "sec-fetch-site": "same-origin"}, 403),
        ({"origin": "http://127.0.0.1.example.test", "host": "127.0.0.1.example.test"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://["}, 403),
        ({"origin": "http://127.0.0.1:{port}"}, 200),
        ({"origin": "http://localhost:{port}", "host": "localhost:{port}"}, 200),
        ({"origin": "http://[::1]:{port}", "host": "[::1]:{port}"}, 200),
        ({"host": "bitlean"}, 200),  # as nginx sends it
        ({"origin": "http://127.0.0.1:1", "host": "bitlean", "sec-fetch-site": "same-origin"}, 200),
    ],
)
def test_pages_of_other_sites_are_refused(server, headers, status):
    headers = {name: value.format(port=server.base_url.port) for name, value in headers.items()}
    headers["content-type"] = "text/plain"
    for reply in (
        server.post("/embed", content='{"inputs": "a"}', headers=headers),
        server.post("/v1/completions", content='{"prompt": "a"}', headers=headers),
        server.get("/metrics", headers=headers),
    ):
        assert reply.status_code == status
        assert ("--cors-allow-origin" in reply.text) == (status == 403)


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


def test_a_document_has_the_score_of_its_best_chunk(server, local):
    def scores(documents, **options):
        found = client.rerank(model="reranker", query="the film", documents=documents, **options)
        return [(one.index, one.relevance_score) for one in found.results]

    def best(texts):
        return local["reranker"].rerank("the film", texts)[0]["score"]

    client = cohere.Client("none", base_url=server.url)
    parts = [" ".join([word] * 37) for word in ("so", "great", "awful", "book")]  # 42 in all
    parts.sort(key=lambda part: best([part]))
    for count in (1, 2, 3, 10):
        expected = sorted([(0, best(["a"])), (1, best(parts[:count]))], key=lambda p: -p[1])
        assert scores(["a", " ".join(parts)], max_chunks_per_doc=count) == expected
    titled = [{"title": "a book", "text": "so"}]
    assert scores(titled, rank_fields=["title", "text"]) == [(0, best(["a book so"]))]


def test_states_of_tokens_and_decoding(server, local):
    texts = ["a great film", "so"]
    ids = [
        [t["id"] for t in one] for one in server.post("/tokenize", json={"inputs": texts}).json()
    ]
    found = server.post("/embed_all", json={"inputs": texts}).json()
    for states, row in zip(found, ids, strict=True):
        assert_same(floats(states), local["embedder"]([row]).last_hidden_state[0].numpy())
    words = [row[1:-1] for row in ids]
    assert server.post("/decode", json={"ids": words}).json() == texts
    assert server.post("/decode", json={"ids": [*words[1], 3]}).json() == ["so"]
    whole = server.post("/decode", json={"ids": ids[1], "skip_special_tokens": False})
    assert whole.json() == ["[CLS] so [SEP]"]


@pytest.mark.parametrize("path", ["/similarity", "/"])
def test_similarity_follows_its_parameters(server, path):
    def asked(**parameters):
        inputs = {"source_sentence": "film " * 40, "sentences": ["so " * 40 + "film " * 40]}
        return server.post(path, json={"inputs": inputs, "parameters": parameters})

    assert asked(truncation_direction="Left").json() == pytest.approx([1])
    assert asked(truncate=None).json()[0] < 0.999
    assert "over 42 tokens" in asked(truncate=False).text
    assert "no prompt called 'x'" in asked(prompt_name="x").text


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
        ("/decode", {"ids": [5, 999]}, 422, "no token 999"),
        ("/decode", {"ids": [[5], [-1]]}, 422, "ids.1.0"),
        ("/decode", {"ids": []}, 400, "Empty"),
        ("/embed_all", {"inputs": "a", "model": "reranker"}, 424, "can embed"),
        ("/predict", {"inputs": ["a", "b", "c"]}, 422, "one text or a pair"),
        ("/v2/rerank", {"query": "a", "documents": [{"title": "b"}]}, 422, "detail"),
        ("/v1/completions", {"prompt": [5] * 4000}, 400, "context_length_exceeded"),
        ("/v1/completions", {"prompt": "a", "logprobs": 21}, 422, "logprobs"),
        ("/v1/completions", {"prompt": "a", "logit_bias": {"999": 1}}, 422, "999"),
        ("/v1/completions", {"prompt": ["a", "b"], "n": 99}, 422, "limit of 128"),
        ("/v1/chat/completions", {"messages": ASKED, "tools": [{}]}, 422, "tools"),
        (
            "/v1/chat/completions",
            {"messages": ASKED, "response_format": {"type": "regex"}},
            422,
            "response_format",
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
    short = {"ions": {"max_tokens": 3}, "nses": {"max_output_tokens": 3}}
    short["chat"] = {"options": {"num_predict": 3}}
    for path in (
        "/embed",
        "/",
        "/predict",
        "/tokenize",
        "/decode",
        "/v2/rerank",
        "/v1/embeddings",
        "/v1/completions",
        "/v1/chat/completions",
        "/v1/messages/count_tokens",
        "/v1/responses",
        "/api/chat",
    ):

        @settings(max_examples=20, suppress_health_check=list(HealthCheck))
        @given(case=schema[path]["POST"].as_strategy())
        def check(case):
            if isinstance(case.body, dict):  # or nearly all would be a 404, or take long
                case.body |= {"model": None} | short.get(case.path[-4:], {})
            reply = case.call(server.url)
            statuses.add(reply.status_code)
            assert reply.status_code < 500

        check()
    assert statuses >= {200, 422}
