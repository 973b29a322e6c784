"""The routes of text-embeddings-inference."""

from importlib.metadata import version
from itertools import accumulate
from typing import Annotated, Any, Literal

import numpy as np
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ConfigDict, Field
from starlette.responses import Response

from bitlean.encoder import scores
from bitlean.server import spans
from bitlean.server.bodies import (
    Body,
    Count,
    Cutting,
    Inputs,
    Many,
    Strict,
    Truncating,
    as_list,
    parsed,
)
from bitlean.server.call import Call, Route
from bitlean.server.dialects import TEI, Refusal
from bitlean.server.models import POOLINGS, ServedEncoder
from bitlean.server.rerank import RerankRequest, rerank

_FUNCTIONS = {"sigmoid": scores.sigmoid, "softmax": scores.softmax, "none": scores.identity}
_MOST_TOKENIZED = 2**19  # characters; each token's entry takes 400 bytes
_MOST_STATES = 2**24  # numbers in a reply of /embed_all; each takes 12 bytes

TokenId = Annotated[int, Field(ge=0, lt=2**32)]


class InputsRequest(Truncating):
    """That of /embed_sparse and /embed_all."""

    inputs: Inputs
    prompt_name: str | None = None


class EmbedRequest(InputsRequest):
    normalize: bool = True
    dimensions: Count | None = None


class Labelling(Strict):
    """The `parameters` of huggingface_hub's text_classification."""

    top_k: Count | None = None
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None


class PredictRequest(Truncating):
    inputs: str | Many[str] | Many[Many[str]]
    raw_scores: bool = False
    parameters: Labelling | None = None


class Sentences(Strict):
    source_sentence: str
    sentences: Many[str]


class SimilarityParameters(Cutting):
    prompt_name: str | None = None


class SimilarityRequest(Body, SimilarityParameters):
    """Its options may stand in `parameters`, as for TEI, or beside `inputs`, as for /embed."""

    inputs: Sentences
    parameters: SimilarityParameters | None = None


class TokenizeRequest(Body):
    inputs: str | Many[str]
    add_special_tokens: bool = True
    prompt_name: str | None = None


class DecodeRequest(Body):
    ids: Many[TokenId] | Many[Many[TokenId]]
    skip_special_tokens: bool = True


class AnyRequest(Body):
    """That of another route, or of a task of huggingface_hub."""

    model_config = ConfigDict(extra="ignore")  # until its kind is known
    inputs: Any = None
    query: Any = None
    parameters: Any = None


def _filled(items: list[Any]) -> list[Any]:
    """The same items, if none is empty."""
    if not all(items):
        raise Refusal(400, "an input is empty: leave it out")
    return items


async def embed(call: Call, body: EmbedRequest) -> list[Any]:
    """A vector for each input."""
    model, items = call.model(body, "embed"), _filled(as_list(body.inputs))
    return await call.run(model, "embed", items, body, body.dimensions, body.normalize)


async def embed_sparse(call: Call, body: InputsRequest) -> list[Any]:
    """For each input, the `index` and `value` of each token that has a weight."""
    model, items = call.model(body, "embed_sparse"), _filled(as_list(body.inputs))
    return [
        [{"index": i, "value": v} for i, v in zip(one["indices"], one["values"], strict=True)]
        for one in await call.run(model, "embed_sparse", items, body)
    ]


async def embed_all(call: Call, body: InputsRequest) -> list[Any]:
    """For each input, the last layer's state of each token, neither pooled nor normalized."""
    model, items = call.model(body, "embed"), _filled(as_list(body.inputs))
    call.most_tokens = min(call.most_tokens, _MOST_STATES // model.hidden_size)
    return await call.run(model, "embed_all", items, body)


async def similarity(call: Call, body: SimilarityRequest) -> Any:
    """The cosine of each sentence to the source."""
    if body.parameters:
        body = body.model_copy(update=body.parameters.model_dump(exclude_none=True))
    call.check_count(len(body.inputs.sentences))
    texts = _filled([body.inputs.source_sentence, *body.inputs.sentences])
    source, *others = await call.run(call.model(body, "embed"), "embed", texts, body, None, True)
    return (np.array(others, np.float64) @ source).tolist()


async def predict(call: Call, body: PredictRequest) -> list[Any]:
    """Each `label` and its `score`, the best first; nested, for a batch. Two strings are a pair."""
    model, given, options = call.model(body, "predict"), body.inputs, body.parameters or Labelling()
    is_batch = bool(given) and isinstance(given[0], list)
    groups: list[Any] = [[given]] if isinstance(given, str) else given if is_batch else [given]
    if any(len(_filled(texts)) > 2 for texts in _filled(groups)):
        raise Refusal(422, 'an input is one text or a pair. Write a batch as [["a"], ["b"], ["c"]]')
    items = [tuple(texts) if texts[1:] else texts[0] for texts in groups]
    logits = np.array(await call.run(model, "predict", items, body))
    function = options.function_to_apply or ("none" if body.raw_scores else "")
    rows, labels = _FUNCTIONS.get(function, model.score("predict"))(logits), model.labels
    found = [
        [{"label": labels[index], "score": row[index]} for index in order[: options.top_k]]
        for row, order in zip(
            rows.tolist(), np.argsort(-logits, kind="stable").tolist(), strict=True
        )
    ]
    # huggingface_hub, which sends parameters, takes the first item of the reply.
    return found if is_batch or body.parameters else found[0]


async def by_model(call: Call, body: AnyRequest) -> Any:
    """As the route that fits the body and the model, in the shapes of huggingface_hub."""
    if body.query is not None:
        return await rerank(call, parsed(RerankRequest, call.data))
    if isinstance(body.inputs, dict) and "question" in body.inputs:
        return await spans.answer_for_hub(call, parsed(spans.HubAnswerRequest, call.data))
    if isinstance(body.inputs, dict):
        return await similarity(call, parsed(SimilarityRequest, call.data))
    has_labels = any({"predict", "tag"} & {*model.tasks} for model in call.server.models)
    asks_for_labels = has_labels and body.parameters is not None and not body.model
    tasks = ("predict", "tag") if asks_for_labels else ("embed", "embed_sparse", "predict", "tag")
    model = call.model(body, *tasks)
    handlers: dict[str, Any] = {
        "embed": (embed, EmbedRequest),
        "embed_sparse": (embed_sparse, InputsRequest),
        "predict": (predict, PredictRequest),
        "tag": (spans.tag_for_hub, spans.HubTagRequest),
    }
    handler, kind = handlers[next(task for task in model.tasks if task in tasks)]
    return await handler(call, parsed(kind, call.data))


async def tokenize(call: Call, body: TokenizeRequest) -> list[Any]:
    """For each input, its tokens, with offsets in bytes."""
    model, texts = call.model(body), _filled(as_list(body.inputs))
    call.check_count(len(texts))
    if body.prompt_name is not None and not isinstance(model, ServedEncoder):
        raise Refusal(422, "this model has no prompts: leave out prompt_name")
    if not hasattr(model.splitter, "encode_batch"):
        raise Refusal(424, "this model's tokenizer gives no offsets")
    prompt = (
        call.prompt(model, "embed", body.prompt_name) if isinstance(model, ServedEncoder) else ""
    )
    if sum(map(len, texts)) > _MOST_TOKENIZED:
        raise Refusal(422, f"there are over {_MOST_TOKENIZED:,} characters, the limit: send fewer")

    def tokens_of(text: str) -> list[dict[str, Any]]:
        (found,) = model.splitter.encode_batch([text], add_special_tokens=body.add_special_tokens)
        places = [*accumulate((len(letter.encode()) for letter in text), initial=0)]
        return [
            {"id": id, "text": token, "special": True, "start": None, "stop": None}
            if is_added
            else {
                "id": id,
                "text": text[a:b],
                "special": False,
                "start": places[a],
                "stop": places[b],
            }
            for id, token, is_added, (a, b) in zip(
                found.ids, found.tokens, found.special_tokens_mask, found.offsets, strict=True
            )
        ]

    return await call.read(lambda: [tokens_of(prompt + text) for text in texts])


async def decode(call: Call, body: DecodeRequest) -> list[str]:
    """The text of each list of token ids."""
    splitter, items = call.model(body).splitter, _filled(as_list(body.ids))
    call.check_count(len(items))
    call.count_tokens(sum(map(len, items)))
    if not hasattr(splitter, "id_to_token"):
        raise Refusal(424, "this model's tokenizer exists only in Python: decode with transformers")

    def text_of(ids: list[int]) -> str:
        # The library would leave these out in silence.
        if unknown := [id for id in set(ids) if splitter.id_to_token(id) is None]:
            raise ValueError(f"this model has no token {min(unknown)}: send ids of /tokenize")
        return str(splitter.decode(ids, skip_special_tokens=body.skip_special_tokens))

    return await call.read(lambda: [text_of(ids) for ids in items])


async def info(call: Call, _: None) -> dict[str, Any]:
    """The first model, and the server's limits."""
    model, kind = call.model(None), dict[str, Any](generator={})
    if model.tasks[0].startswith("embed"):
        names = {ours: theirs.replace("-", "_") for theirs, ours in POOLINGS.items()}
        pooling = names.get(model.recipe.poolings[0], model.recipe.poolings[0])
        kind = {"embedding": {"pooling": pooling if model.tasks[0] == "embed" else "splade"}}
    elif model.tasks[0] == "answer":
        kind = {"answerer": {}}
    elif isinstance(model, ServedEncoder):
        ids = {label: index for index, label in enumerate(model.labels)}
        labels = {"id2label": {str(index): label for label, index in ids.items()}, "label2id": ids}
        kind = {{"tag": "tagger", "rerank": "reranker"}.get(model.tasks[0], "classifier"): labels}
    hidden = ("api_key", "cors_allow_origin", "default_prompt", "default_prompt_name")
    return {
        **dict.fromkeys(("model_id", "served_model_name"), model.name),
        **dict.fromkeys(("model_sha", "sha", "docker_label")),
        "model_dtype": model.quant or "float32",
        "model_type": kind,
        "max_input_length": model.max_length,
        **{name: value for name, value in vars(call.settings).items() if name not in hidden},
        "version": version("bitlean"),
    }


async def health(call: Call, _: None) -> Response:
    """Nothing, while the server computes."""
    return Response(status_code=200 if call.server.worker.is_alive() else 503)


async def metrics(call: Call, _: None) -> Response:
    """Prometheus' text."""
    return Response(generate_latest(call.server.metrics.registry), media_type=CONTENT_TYPE_LATEST)


ROUTES = [
    Route("POST", ("/embed",), embed, EmbedRequest, TEI),
    Route("POST", ("/embed_sparse",), embed_sparse, InputsRequest, TEI),
    Route("POST", ("/embed_all",), embed_all, InputsRequest, TEI),
    Route("POST", ("/similarity",), similarity, SimilarityRequest, TEI),
    Route("POST", ("/predict",), predict, PredictRequest, TEI),
    Route("POST", ("/", "/invocations"), by_model, AnyRequest, TEI),
    Route("POST", ("/tokenize",), tokenize, TokenizeRequest, TEI),
    Route("POST", ("/decode",), decode, DecodeRequest, TEI),
    Route("GET", ("/info",), info, None, TEI),
    Route("GET", ("/health", "/ping"), health, None, TEI, needs_key=False),
    Route("GET", ("/metrics",), metrics, None, TEI, needs_key=False),
]
