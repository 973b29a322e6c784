"""`bitlean serve`, in which the model called agent answers as a capable one would."""

import json
import time

from bitlean.cli.main import run
from bitlean.server.models import ServedDecoder
from tests.chat.speaking import speaking

MARKUP = '<img src="x" onerror="document.title = 1"> **a** <b>b</b>'


def _call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


# The last of these that is in the prompt decides.
REPLIES = {
    "Hello": "Hi there",
    "Think": "<think>\nLet me see\n</think>\n\nIt is 4",
    "Two cities": "Sure.\n" + _call("weather", city="Oslo") + "\n" + _call("weather", city="Köln"),
    "Where Ada lives": "<think>\nFirst her city\n</think>\n\n" + _call("city_of", person="Ada"),
    "tool\nOslo": _call("weather", city="Oslo"),
    "tool\nsunny": "It is sunny.",
    "Extract": '{"name": "Ada", "age": 36}',
    "Markup": f"<think>{MARKUP}</think>{MARKUP}",
    "Endless": "so " * 1200,
}


def _reply_to(prompt):
    if (key := max(REPLIES, key=prompt.rfind)) == "Endless":
        time.sleep(0.02)  # for each token, so that a test can stop it
    return REPLIES[key]


def _init(self, name, *arguments, usual=ServedDecoder.__init__):
    usual(self, name, *arguments)
    if name == "agent":
        speaking(self.generator, _reply_to)


if __name__ == "__main__":
    ServedDecoder.__init__ = _init
    run()
