"""The routes of taggers and of question answerers."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from bitlean.encoder import windowed
from bitlean.encoder.texts import Reader, check_readable, chunks
from bitlean.server.bodies import Body, Count, Many, Strict, as_list
from bitlean.server.call import Call, Route
from bitlean.server.dialects import TEI, Refusal
from bitlean.server.models import ServedEncoder

_ANSWER_TOKENS = 30


class TagRequest(Body):
    inputs: str | Many[str]


class AnswerRequest(Body):
    question: str | Many[str]
    context: str | Many[str]
    max_answer_tokens: Count = _ANSWER_TOKENS


class Tagging(Strict):
    """The `parameters` of huggingface_hub's token_classification."""

    aggregation_strategy: Literal["first"] | None = None


class HubTagRequest(Body):
    inputs: str
    parameters: Tagging | None = None


class Question(Strict):
    question: str
    context: str


class Answering(Strict):
    """The `parameters` of huggingface_hub's question_answering."""

    top_k: Literal[1] | None = None
    max_answer_len: Count | None = None


class HubAnswerRequest(Body):
    inputs: Question
    parameters: Answering | None = None


async def _results(
    call: Call,
    model: ServedEncoder,
    items: list[Any],
    read: Callable[[Any], list[windowed.Reading]],
) -> list[Any]:
    call.check_count(len(items))
    readings: list[windowed.Reading] = []
    for some in chunks(items):
        texts = [text for item in some for text in ([item] if isinstance(item, str) else item)]
        await call.read(partial(check_readable, texts), 1)
        readings += (new := await call.read(partial(read, some), sum(map(len, texts))))
        call.count_tokens(sum(len(sequence.ids) for one in new for sequence in one.sequences))
    sequences = [sequence for one in readings for sequence in one.sequences]
    outputs = await call.queued((model, "tokens"), model.pipeline.model.token_outputs, sequences)
    return await call.read(lambda: windowed.finished(readings, iter(outputs)))


async def tag(call: Call, body: TagRequest) -> Any:
    """The entities of a text, or of each, with `label`, `text`, `start`, `end` and `score`."""
    model = call.model(body, "tag")
    reader = Reader(model.pipeline.metadata.tokenizer, model.max_length)
    read = partial(windowed.for_entities, reader, model.word_cut, model.labels)
    found = await _results(call, model, as_list(body.inputs), read)
    return found[0] if isinstance(body.inputs, str) else found


async def answer(call: Call, body: AnswerRequest) -> Any:
    """The likeliest `answer` in the context, with `start`, `end` and `score`; a list for lists."""
    model, given = call.model(body, "answer"), (body.question, body.context)
    if len(counts := {len(one) for one in given if isinstance(one, list)}) > 1:
        raise Refusal(422, "give as many questions as contexts, or one text for either")
    questions, contexts = (
        [one] * max(counts or [1]) if isinstance(one, str) else one for one in given
    )
    reader = Reader(model.pipeline.metadata.tokenizer, model.max_length)
    read = partial(windowed.for_answers, reader, body.max_answer_tokens)
    found = await _results(call, model, list(zip(questions, contexts, strict=True)), read)
    call.has_cut |= reader.has_cut
    return found if counts else found[0]


async def tag_for_hub(call: Call, body: HubTagRequest) -> list[dict[str, Any]]:
    found = await tag(call, TagRequest(model=body.model, inputs=body.inputs))
    return [{"entity_group": one.pop("label"), "word": one.pop("text"), **one} for one in found]


async def answer_for_hub(call: Call, body: HubAnswerRequest) -> Any:
    most = (body.parameters and body.parameters.max_answer_len) or _ANSWER_TOKENS
    asked = body.inputs.model_dump(include={"question", "context"})
    return await answer(call, AnswerRequest(model=body.model, max_answer_tokens=most, **asked))


ROUTES = [
    Route("POST", ("/tag",), tag, TagRequest, TEI),
    Route("POST", ("/answer",), answer, AnswerRequest, TEI),
]
