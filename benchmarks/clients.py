"""The clients themselves against granite-4.0-350m: tools, JSON, an agent, and lm_eval."""

import json
import tempfile
from pathlib import Path

import anthropic
import jsonschema
import ollama
import openai
import pydantic
from langchain_openai import ChatOpenAI
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from benchmarks import families, serving
from bitlean.chat.prompting import Chat
from bitlean.decoder import Decoder
from bitlean.decoder.sampling import Sampling
from bitlean.decoder.scheduler import Scheduler
from tests.chat.schemas import made_up
from tests.lm_eval_task import scores_of

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "get_weather", "description": "Tells a city's weather.", "parameters": CITY}
TOOLS = [{"type": "function", "function": FUNCTION}]
WEATHER, PERSON = "What is the weather in Oslo?", "Extract the person: Ada is 36 years old."


class Person(pydantic.BaseModel):
    name: str
    age: int


def asking(text):
    return {"model": "granite", "messages": [{"role": "user", "content": text}]}


def by_openai(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    with client.chat.completions.stream(
        tools=[{"type": "function", "function": FUNCTION | {"strict": True}}],
        temperature=0,
        **asking(WEATHER),
    ) as stream:
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    reply = client.chat.completions.parse(response_format=Person, temperature=0, **asking(PERSON))
    return json.loads(call.function.arguments), reply.choices[0].message.parsed


def by_responses(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none").responses
    usual = {"model": "granite", "temperature": 0}
    with client.stream(input=WEATHER, tools=[{"type": "function", **FUNCTION}], **usual) as stream:
        call = stream.get_final_response().output[-1]
    return json.loads(call.arguments), client.parse(
        input=PERSON, text_format=Person, **usual
    ).output_parsed


def by_anthropic(url):
    client = anthropic.Anthropic(base_url=url, api_key="none").messages
    usual = {"max_tokens": 99, "extra_body": {"temperature": 0}}
    with client.stream(
        tools=[{"name": "get_weather", "input_schema": CITY}], **usual, **asking(WEATHER)
    ) as stream:
        call = stream.get_final_message().content[-1]
    return call.input, client.parse(output_format=Person, **usual, **asking(PERSON)).parsed_output


def by_ollama(url):
    client, options = ollama.Client(url), {"temperature": 0}
    (call,) = client.chat(tools=TOOLS, options=options, **asking(WEATHER)).message.tool_calls
    reply = client.generate("granite", PERSON, format=Person.model_json_schema(), options=options)
    return call.function.arguments, Person.model_validate_json(reply.response)


def by_langchain(url):
    chat = ChatOpenAI(model="granite", base_url=f"{url}/v1", api_key="none", temperature=0)
    (call,) = chat.bind_tools(TOOLS).invoke(WEATHER).tool_calls
    return call["args"], chat.with_structured_output(Person).invoke(PERSON)


def agents_job(url):
    used = []

    def get_city(person: str) -> str:
        """Tells the city in which a person lives."""
        used.append(f"get_city({person})")
        return "Oslo"

    def get_weather(city: str) -> str:
        """Tells a city's weather."""
        used.append(f"get_weather({city})")
        return "sunny, 21 degrees"

    model = OpenAIChatModel("granite", provider=OpenAIProvider(f"{url}/v1", "none"))
    agent = Agent(model, tools=[get_city, get_weather], model_settings={"temperature": 0})
    answer = agent.run_sync(
        "Find the city in which Ada lives, and then get the weather there."
    ).output
    return f"{', '.join(used)}: {answer}"


def valid_replies(folder):
    generator = Decoder.from_pretrained(folder).generator
    scheduler, schemas = Scheduler(generator.model), {}
    for seed in range(200):
        prompt = generator.chats.prompt(
            Chat(asking("Give an example in JSON.")["messages"], schema=made_up(seed))
        )
        schemas[generator.start(prompt, Sampling(100, seed=seed))] = made_up(seed)
    scheduler.waiting += schemas
    texts = dict.fromkeys(schemas, "")
    for one, event in scheduler.run():
        texts[one] += event.text
    finished = [one for one in schemas if one.finish_reason == "stop"]
    valid = sum(
        jsonschema.Draft202012Validator(schemas[o]).is_valid(json.loads(texts[o])) for o in finished
    )
    return f"{len(finished)} finished within 100 tokens, and {valid} are valid"


def run(report, arguments):
    folder, rows = str(families.folder_of("granite-4.0-350m")), []
    clients = {
        "`openai`, chat": by_openai,
        "`openai`, Responses": by_responses,
        "`anthropic`": by_anthropic,
        "`ollama`": by_ollama,
        "LangChain": by_langchain,
    }
    with serving.started("bitlean", folder) as (port, _):
        for name, ask in clients.items():
            called, person = ask(url := f"http://127.0.0.1:{port}")
            rows.append([name, f"A call with {json.dumps(called)}; {person!r}"])
        rows.append(["An agent of pydantic-ai", agents_job(url)])
    with (
        serving.started("bitlean", folder, "--quant", "none") as (port, _),
        tempfile.TemporaryDirectory() as work,
    ):
        ours, theirs = scores_of(folder, f"http://127.0.0.1:{port}", Path(work))
    worst = max(abs(a - b) for a, b in zip(ours, theirs, strict=True))
    rows.append(
        ["lm_eval, in float", f"{len(ours)} scores, within {worst:.0e} of its `hf` backend's"]
    )
    rows.append(["200 made-up schemas", valid_replies(folder)])
    report.table("Clients on granite-4.0-350m", ["", "Result"], rows)
