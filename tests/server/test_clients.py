"""The clients themselves, against a scripted model."""

import json

import anthropic
import numpy as np
import ollama
import openai
import pydantic
import pytest
from huggingface_hub import InferenceClient

from bitlean.encoder import Encoder

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Tells the weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
CITIES = [{"city": "Oslo"}, {"city": "Köln"}]
ADA = {"name": "Ada", "age": 36}


class Person(pydantic.BaseModel):
    name: str
    age: int


def asking(text):
    return {"model": "agent", "messages": [{"role": "user", "content": text}]}


@pytest.fixture
def client(agent):
    with openai.OpenAI(base_url=f"{agent.url}/v1", api_key="secret", max_retries=0) as client:
        yield client


def test_openai_calls_and_their_results(client):
    asked = asking("Two cities") | {
        "tools": [{"type": "function", "function": FUNCTION | {"strict": True}}]
    }
    with client.chat.completions.stream(**asked) as stream:
        choices = [
            stream.get_final_completion().choices[0],
            *client.chat.completions.create(n=2, **asked).choices,
        ]
    for choice in choices:
        calls = choice.message.tool_calls
        assert [json.loads(call.function.arguments) for call in calls] == CITIES
        assert (choice.message.content, choice.finish_reason, calls[1].function.name) == (
            "Sure.",
            "tool_calls",
            "weather",
        )
        results = [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in calls]
        history = {"messages": [*asked["messages"], choice.message, *results]}
        reply = client.chat.completions.create(**asked | history)
        assert reply.choices[0].message.content == "It is sunny."
        assert reply.usage.prompt_tokens_details.cached_tokens > reply.usage.prompt_tokens - 60
    (choice,) = client.chat.completions.create(parallel_tool_calls=False, **asked).choices
    assert len(choice.message.tool_calls) == 1


def test_openai_json_reasoning_and_logprobs(client):
    message = (
        client.chat.completions.parse(response_format=Person, **asking("Extract"))
        .choices[0]
        .message
    )
    assert message.parsed == Person(**ADA)
    reply = client.chat.completions.create(
        response_format={"type": "json_object"}, **asking("Extract")
    )
    assert json.loads(reply.choices[0].message.content) == ADA
    message = client.chat.completions.create(**asking("Think")).choices[0].message
    assert (message.reasoning_content, message.reasoning, message.content) == (
        "Let me see",
        "Let me see",
        "It is 4",
    )
    deltas = [
        c.choices[0].delta for c in client.chat.completions.create(stream=True, **asking("Think"))
    ]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == "Let me see"
    off = client.chat.completions.create(reasoning_effort="none", max_tokens=9, **asking("Think"))
    assert not hasattr(off.choices[0].message, "reasoning")
    asked = asking("Hello") | {"logprobs": True, "top_logprobs": 2}
    entries = client.chat.completions.create(**asked).choices[0].logprobs.content
    assert b"".join(bytes(one.bytes) for one in entries) == b"Hi there"
    assert all(
        one.logprob <= one.top_logprobs[0].logprob < 0 and one.top_logprobs[1] for one in entries
    )
    chunks = (c.choices[0].logprobs for c in client.chat.completions.create(stream=True, **asked))
    assert [one for logprobs in chunks if logprobs for one in logprobs.content] == entries


def test_openai_echo(client):
    asked = {"model": "agent", "prompt": "é Hello", "echo": True, "logprobs": 1}
    (whole,) = client.completions.create(**asked).choices
    assert whole.text == "é HelloHi there" and whole.logprobs.token_logprobs[0] is None
    assert whole.logprobs.tokens[-1] == "<|im_end|>" and whole.logprobs.text_offset[-1] == 15
    pieces = [chunk.choices[0] for chunk in client.completions.create(stream=True, **asked)]
    assert "".join(piece.text for piece in pieces) == whole.text
    assert [
        n for piece in pieces for n in piece.logprobs.token_logprobs
    ] == whole.logprobs.token_logprobs
    (scored,) = client.completions.create(max_tokens=0, **asked).choices
    assert (
        scored.logprobs.token_logprobs
        == whole.logprobs.token_logprobs[: len(scored.logprobs.tokens)]
    )
    assert (scored.text, scored.finish_reason) == ("é Hello", "length")


def test_responses(client):
    person = {"type": "object", "properties": {"person": {"type": "string"}}}
    tools = [
        {"type": "function", **FUNCTION},
        {"type": "function", "name": "city_of", "parameters": person},
    ]
    asked = {"model": "agent", "tools": tools, "instructions": "Be kind.", "store": False}
    asked["input"] = items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Where Ada lives"}]}
    ]
    with client.responses.stream(include=["reasoning.encrypted_content"], **asked) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert [item.id for item in done] == [item.id for item in streamed.output]
    for thought, call in (done, client.responses.create(**asked).output):
        assert (thought.content[0].text, call.name, call.arguments) == (
            "First her city",
            "city_of",
            '{"person": "Ada"}',
        )
    items += [
        *streamed.output,
        {"type": "function_call_output", "call_id": done[1].call_id, "output": "sunny"},
    ]
    with client.responses.stream(**asked) as stream:
        text = "".join(
            event.delta for event in stream if event.type == "response.output_text.delta"
        )
        assert text == stream.get_final_response().output_text == "It is sunny."
    assert client.responses.parse(
        model="agent", input="Extract", text_format=Person
    ).output_parsed == Person(**ADA)
    cut = client.responses.create(model="agent", input="Hello", max_output_tokens=2, top_logprobs=1)
    assert (cut.status, cut.usage.output_tokens, len(cut.output[0].content[0].logprobs)) == (
        "incomplete",
        2,
        2,
    )
    space = {"type": "namespace", "name": "sky", "tools": [{"type": "function", "name": "now"}]}
    options = {
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "none"},
    }
    (call,) = client.responses.create(model="agent", input="Hello", tools=[space], **options).output
    assert (call.namespace, call.name) == ("sky", "now")


def test_anthropic(agent):
    client = anthropic.Anthropic(base_url=agent.url, api_key="secret", max_retries=0)
    tools = [{"name": "weather", "input_schema": CITY, "cache_control": {"type": "ephemeral"}}]
    counted = asking("Two cities") | {"tools": tools, "system": "Be kind."}
    with client.messages.stream(**(asked := counted | {"max_tokens": 300})) as stream:
        replies = stream.get_final_message(), client.beta.messages.create(**asked)
    for reply in replies:
        said, *calls = reply.content
        assert (said.text, [call.input for call in calls], reply.stop_reason) == (
            "Sure.",
            CITIES,
            "tool_use",
        )
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": "sunny"} for call in calls
        ]
        turns = [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]
        last = client.messages.create(**asked | {"messages": asked["messages"] + turns})
        assert (last.content[0].text, last.stop_reason) == ("It is sunny.", "end_turn")
    billed = [
        {"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Be kind.")
    ]
    assert (
        client.messages.count_tokens(**counted | {"system": billed}).input_tokens
        == reply.usage.input_tokens
    )
    asked = asking("Think") | {"max_tokens": 60}
    with client.messages.stream(thinking={"type": "adaptive"}, **asked) as stream:
        thought, said = stream.get_final_message().content
    assert (thought.thinking, said.text) == ("Let me see", "It is 4")
    short = client.messages.create(thinking={"type": "enabled", "budget_tokens": 5}, **asked)
    assert short.content[0].thinking == "Let"
    assert {block.type for block in client.messages.create(**asked).content} <= {"text"}
    stopped = client.messages.create(max_tokens=30, stop_sequences=["x", "the"], **asking("Hello"))
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "Hi ",
        "stop_sequence",
        "the",
    )
    assert client.messages.parse(
        max_tokens=60, output_format=Person, **asking("Extract")
    ).parsed_output == Person(**ADA)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        client.messages.create(max_tokens=1, **asking("7" * 5000))
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="wrong").messages.create(max_tokens=1, **asking("a"))
    for key, status in ("secret", 200), ("wrong", 401):
        assert (
            agent.get("/v1/models", headers={"authorization": "", "x-api-key": key}).status_code
            == status
        )


def test_ollama(agent, folder):
    def weather(city: str) -> str:
        """Tells the weather."""

    client = ollama.Client(agent.url, headers={"authorization": "Bearer secret"}, trust_env=False)
    asked = asking("Two cities") | {"tools": [weather], "options": {"num_ctx": 64, "seed": 1}}
    message, lines = client.chat(**asked).message, list(client.chat(stream=True, **asked))
    for calls in (message.tool_calls, [c for line in lines for c in line.message.tool_calls or ()]):
        assert [call.function.arguments for call in calls] == CITIES
    assert [line.done for line in lines[-2:]] == [False, True] and lines[-1].eval_duration > 0
    asked["messages"] += [message, {"role": "tool", "tool_name": "weather", "content": "sunny"}]
    assert client.chat(**asked).message.content == "It is sunny."
    reply = client.generate("agent:latest", "Think", think=True, keep_alive="5m")
    assert (reply.thinking, reply.response, reply.done_reason) == ("Let me see", "It is 4", "stop")
    assert (
        json.loads(client.generate("agent", "Extract", format=Person.model_json_schema()).response)
        == ADA
    )
    cut = client.generate("agent", "Hello", raw=True, options={"num_predict": 2}, logprobs=True)
    assert (cut.response, cut.done_reason, len(cut.logprobs)) == (
        "Hi",
        "length",
        2,
    ) and cut.prompt_eval_count <= 5
    assert client.generate("agent").done_reason == "load"
    expected = Encoder.from_pretrained(folder / "embedder").embed(["a book"], normalize=True)
    assert np.array_equal(np.float32(client.embed("embedder", "a book").embeddings), expected)
    assert [one.model for one in client.list().models][:2] == ["agent", "embedder"]
    shown = client.show("agent")
    assert (shown.capabilities, shown.modelinfo["llama.context_length"]) == (
        ["completion", "tools", "thinking"],
        4000,
    )
    assert agent.get("/api/version").json()["version"]
    with pytest.raises(ollama.ResponseError, match="no model of that name"):
        client.show("other")


def test_langchain(agent):
    from langchain_openai import ChatOpenAI

    for options in ({}, {"use_responses_api": True}):
        chat = ChatOpenAI(model="agent", base_url=f"{agent.url}/v1", api_key="secret", **options)
        first, *others = (bound := chat.bind_tools(TOOLS)).stream("Two cities")
        for message in (bound.invoke("Two cities"), sum(others, first)):
            assert [call["args"] for call in message.tool_calls] == CITIES
        assert chat.with_structured_output(Person).invoke("Extract") == Person(**ADA)


@pytest.mark.parametrize("kind", ["OpenAIChatModel", "OpenAIResponsesModel"])
def test_an_agent_of_pydantic_ai_finishes_a_job_of_two_tools(agent, kind):
    from pydantic_ai import Agent
    from pydantic_ai.models import openai as models
    from pydantic_ai.providers.openai import OpenAIProvider

    def city_of(person: str) -> str:
        return {"Ada": "Oslo"}[person]

    def weather(city: str) -> str:
        return {"Oslo": "sunny"}[city]

    model = getattr(models, kind)("agent", provider=OpenAIProvider(f"{agent.url}/v1", "secret"))
    result = Agent(model, tools=[city_of, weather]).run_sync("Where Ada lives, how is it?")
    assert (result.output, len(result.all_messages())) == ("It is sunny.", 6)


def test_taggers_and_answerers(agent, folder, monkeypatch):
    texts = ["a great film, so awful " * 20, "so", ""]
    tagger, answerer = (Encoder.from_pretrained(folder / name) for name in ("tagger", "answerer"))
    assert agent.post("/tag", json={"inputs": texts}).json() == tagger.tag(texts) != [[]] * 3
    assert agent.post("/tag", json={"inputs": "a film"}).json() == tagger.tag("a film")
    asked = {"question": "the book", "context": texts, "max_answer_tokens": 2}
    assert agent.post("/answer", json=asked).json() == answerer.answer(**asked)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    found = InferenceClient(agent.url, token="secret").question_answering("the book", texts[0])
    assert found.answer == answerer.answer("the book", texts[0])["answer"]
    found = agent.post("/", json={"model": "tagger", "inputs": texts[0], "parameters": {}}).json()
    assert [(e["entity_group"], e["word"]) for e in found] == [
        (e["label"], e["text"]) for e in tagger.tag(texts[0])
    ]


HELLO, IMAGE = asking("Hello"), {"type": "image", "source": {"data": "a"}}
UNIQUE = {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/v1/chat/completions", HELLO | {"response_format": UNIQUE}, 422, "uniqueItems"),
        ("/v1/chat/completions", HELLO | {"top_logprobs": 2}, 422, "needs logprobs"),
        ("/v1/chat/completions", HELLO | {"functions": [FUNCTION]}, 422, "'functions' is not"),
        ("/v1/chat/completions", HELLO | {"tool_choice": "required"}, 422, "no tools"),
        ("/v1/chat/completions", {"messages": [{"role": "user"}]}, 422, "content"),
        ("/v1/responses", {"input": "a", "previous_response_id": "b"}, 422, "whole history"),
        ("/v1/responses", {"input": [{"type": "item_reference"}]}, 422, "item_reference"),
        ("/v1/responses", {"input": "a", "tools": [{"type": "web_search"}]}, 422, "web_search"),
        ("/v1/messages", HELLO, 400, "max_tokens"),
        (
            "/v1/messages",
            {"max_tokens": 1, "messages": [{"role": "user", "content": [IMAGE]}]},
            400,
            "image",
        ),
        (
            "/v1/messages",
            {"max_tokens": 1, "messages": [{"role": "assistant", "content": "{"}]},
            400,
            "prefilled",
        ),
        ("/api/chat", HELLO | {"options": {"mirostat": 2}}, 400, "mirostat"),
        ("/api/generate", {"prompt": "a", "images": ["b"]}, 400, "images"),
        ("/api/generate", {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        ("/answer", {"question": ["a"], "context": ["a", "b"]}, 422, "as many"),
        ("/tag", {"inputs": []}, 400, "no inputs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_could_change_the_result_is_followed_or_refused(agent, path, body, status, message):
    reply = agent.post(path, json=body)
    assert (reply.status_code, message in reply.text) == (status, True), reply.text
