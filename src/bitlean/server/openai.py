"""OpenAI's routes for models and embeddings."""

import base64
from typing import Any, Literal

from bitlean.server.bodies import Body, Count, Inputs, as_list
from bitlean.server.call import Call, Route
from bitlean.server.dialects import OPENAI, Refusal
from bitlean.server.models import Served, choose


class EmbeddingsRequest(Body):
    input: Inputs
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] | None = None
    user: str | None = None


async def models(call: Call, _: None) -> dict[str, Any]:
    """Each model's `id` and `tasks`, in `data`."""
    return {"object": "list", "data": [_described(call, one) for one in call.server.models]}


async def named_model(call: Call, _: None) -> dict[str, Any]:
    """The `id` of the model that answers to this name."""
    return _described(call, choose(call.server.models, call.path_params["model"]))


def _described(call: Call, model: Served) -> dict[str, Any]:
    created = call.server.started
    usual = {"id": model.name, "object": "model", "created": created, "owned_by": "bitlean"}
    return usual | {"tasks": model.tasks, "max_model_len": model.max_length}


async def embeddings(call: Call, body: EmbeddingsRequest) -> dict[str, Any]:
    """An `embedding` of length 1 for each input, in `data`."""
    model, texts = call.model(body, "embed"), as_list(body.input)
    if texts and not isinstance(texts[0], str):
        raise Refusal(
            422,
            "token ids do not say which vocabulary they are from: send texts. In LangChain, give "
            "OpenAIEmbeddings check_embedding_ctx_length=False",
            "input",
        )
    vectors = await call.run(model, "embed", texts, body, body.dimensions, True)
    if body.encoding_format == "base64":
        vectors = [base64.b64encode(vector).decode() for vector in vectors]
    return {
        "object": "list",
        "model": model.name,
        "data": [
            {"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors)
        ],
        "usage": {"prompt_tokens": call.tokens, "total_tokens": call.tokens},
    }


ROUTES = [
    Route("GET", ("/v1/models",), models, None, OPENAI),
    Route("GET", ("/v1/models/{model:path}",), named_model, None, OPENAI),
    Route("POST", ("/v1/embeddings", "/embeddings"), embeddings, EmbeddingsRequest, OPENAI),
]
