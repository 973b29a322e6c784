"""Reranking, for TEI's clients, and for Cohere's and Jina's."""

import uuid
from typing import Any, Literal

import numpy as np

from bitlean.encoder import ranking
from bitlean.server.bodies import Body, Count, Many, Truncating
from bitlean.server.call import Call, Route
from bitlean.server.errors import Refusal, as_cohere, as_tei


class RerankRequest(Truncating):
    query: str
    texts: Many[str]
    raw_scores: bool = False
    return_text: bool = False


class CohereRequest(Body):
    query: str
    documents: Many[str | dict[str, Any]]
    top_n: Count | None = None
    return_documents: bool | None = None
    rank_fields: Many[Literal["text"]] | None = None
    max_tokens_per_doc: Count | None = None
    priority: int | None = None  # there is one queue


async def _ranked(
    call: Call, body: RerankRequest | CohereRequest, texts: list[str], is_raw: bool = False
) -> list[ranking.Ranked]:
    model = call.model(body, "rerank")
    logits = np.array(await call.run(model, "rerank", [(body.query, t) for t in texts], body))
    ranked = ranking.ranked(logits, model.relevant, model.score("rerank"), None)
    for one in ranked if is_raw else ():
        one["score"] = float(logits[one["index"], model.relevant])
    return ranked


async def rerank(call: Call, body: RerankRequest) -> list[dict[str, Any]]:
    """Each text's `index` and `score`, the best first."""
    return [
        {**one, **({"text": body.texts[one["index"]]} if body.return_text else {})}
        for one in await _ranked(call, body, body.texts, body.raw_scores)
    ]


async def cohere(call: Call, body: CohereRequest) -> dict[str, Any]:
    """Each document's `index` and `relevance_score`, the best first, in `results`."""
    model = call.model(body, "rerank")
    call.check_count(len(body.documents))
    documents = [{"text": item} if isinstance(item, str) else item for item in body.documents]
    texts: list[Any] = [document.get("text") for document in documents]
    if not all(isinstance(text, str) for text in texts):
        raise Refusal(422, 'each document must be a string, or an object with a "text"')
    if (most := body.max_tokens_per_doc or model.max_length) < model.max_length:
        tokenizer = model.encoder._metadata.tokenizer
        found = await call.read(
            lambda: tokenizer.split_with_offsets([t[: 64 * most] for t in texts])
        )
        texts = [
            t[: f.offsets[most - 1][1]] if len(f) > most else t
            for t, f in zip(texts, found, strict=True)
        ]
    results = [
        {"index": one["index"], "relevance_score": one["score"]}
        | ({"document": documents[one["index"]]} if body.return_documents else {})
        for one in (await _ranked(call, body, texts))[: body.top_n]
    ]
    usage = {"total_tokens": call.tokens}
    return {"id": uuid.uuid4().hex, "model": model.name, "results": results, "usage": usage}


ROUTES = [
    Route("POST", ("/rerank",), rerank, RerankRequest, as_tei),
    Route("POST", ("/v1/rerank", "/v2/rerank"), cohere, CohereRequest, as_cohere),
]
