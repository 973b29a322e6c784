"""Reranking, for TEI's clients, and for Cohere's and Jina's."""

import uuid
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from bitlean.encoder import ranking
from bitlean.server.bodies import Body, Count, Many, Truncating
from bitlean.server.call import Call, Route
from bitlean.server.dialects import COHERE, TEI, Refusal
from bitlean.server.models import ServedEncoder

_LONGEST_TOKEN = 64  # characters, on average; what lies further on need not be tokenized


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
    rank_fields: Annotated[Many[str], Field(max_length=16)] | None = None
    max_chunks_per_doc: Count | None = None
    max_tokens_per_doc: Count | None = None
    priority: int | None = None  # there is one queue


async def _ranked(
    call: Call, body: RerankRequest | CohereRequest, texts: list[str], is_raw: bool = False
) -> list[ranking.Ranked]:
    """The best first. With `is_raw`, the scores are logits."""
    model = call.model(body, "rerank")
    logits = np.array(await call.run(model, "rerank", [(body.query, t) for t in texts], body))
    ranked = ranking.ranked(logits, model.relevant, model.score("rerank"), None)
    if is_raw:
        for one in ranked:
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
    fields = list(dict.fromkeys(body.rank_fields or ["text"]))
    texts = [_text_of(document, fields) for document in documents]
    chunks = await call.read(lambda: _chunks(call, model, body, texts))
    best: dict[int, float] = {}  # a document has the score of its best chunk
    for one in await _ranked(call, body, [text for _, text in chunks]):
        best.setdefault(chunks[one["index"]][0], one["score"])
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": documents[index]} if body.return_documents else {})
        for index, score in list(best.items())[: body.top_n]
    ]
    usage = {"total_tokens": call.tokens}
    return {"id": uuid.uuid4().hex, "model": model.name, "results": results, "usage": usage}


def _text_of(document: dict[str, Any], fields: list[str]) -> str:
    """The fields that are ranked by, a line each."""
    for field in fields:
        if not isinstance(document.get(field), str):
            message = f"each document must be a string, or an object with a text as {field[:40]!r}"
            raise Refusal(422, message)
    return "\n".join(document[field] for field in fields)


def _chunks(
    call: Call, model: ServedEncoder, body: CohereRequest, texts: list[str]
) -> list[tuple[int, str]]:
    """The parts of the documents that are read, each after its document's index."""
    count, limit = body.max_chunks_per_doc or 1, body.max_tokens_per_doc
    if count == 1 and (limit or model.max_length) >= model.max_length:
        return list(enumerate(texts))
    reader = model.reader("rerank", [(body.query, "")], call.prompt(model, "rerank", None), None)
    size = model.max_length
    if count > 1:
        (asking,) = reader.sequences([(body.query, "")])
        # What the query leaves, though a long one is cut to half.
        size = max(size - len(asking.ids), (size - reader.tokenizer.special_count(2)) // 2, 1)
    most = min(count * size, limit or count * size)
    chunks = []
    for index, text in enumerate(texts):
        (found,) = reader.tokenizer.split_with_offsets([text[: _LONGEST_TOKEN * most]])
        offsets = found.offsets
        end = offsets[most - 1][1] if len(offsets) > most else len(text)
        starts = [0, *(start for start, _ in offsets[size:most:size])]
        chunks += [(index, text[a:b].strip()) for a, b in pairwise([*starts, end])]
        call.check_count(len(chunks))
        call.has_cut |= len(offsets) > most
    return chunks


ROUTES = [
    Route("POST", ("/rerank",), rerank, RerankRequest, TEI),
    Route("POST", ("/v1/rerank", "/v2/rerank"), cohere, CohereRequest, COHERE),
]
