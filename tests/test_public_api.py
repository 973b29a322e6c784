"""What has been released keeps working. `python -m tests.test_public_api` prints today's list."""

import inspect
from importlib import import_module
from pathlib import Path

MODULES = (
    *(
        "",
        ".decoder",
        ".encoder",
        ".functional",
        ".integrations.diffusers",
        ".integrations.transformers",
        ".interop",
    ),
    *(".lora", ".nn", ".optim", ".switch"),
)
RELEASED = Path(__file__).with_name("public_api.txt")


def arguments_of(function):
    """Those that may be given by position, then "*" and the others."""
    parameters = inspect.signature(function).parameters.values()
    ordered = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    named = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    return [name for name in ordered if name != "self"] + ["*"] * bool(named) + named


def is_ours(value):
    return callable(value) and getattr(value, "__module__", "").startswith("bitlean.")


def public_api():
    found = {}
    for module in (import_module(f"bitlean{name}") for name in MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            # What the switch's names stand for depends on the environment.
            is_fixed = is_ours(value) and not module.__name__.endswith("switch")
            found[path] = arguments_of(value) if is_fixed else []
            for key in vars(value) if is_fixed and inspect.isclass(value) else ():
                if not key.startswith("_") and is_ours(method := getattr(value, key)):
                    found[f"{path}.{key}"] = arguments_of(method)
    return found


def test_names_and_arguments_stay():
    today = public_api()
    released = {name: rest for name, *rest in map(str.split, RELEASED.read_text().splitlines())}
    assert released.keys() <= today.keys()
    methods = {name for name in today if name.split(".")[-2][0].isupper()}
    assert today.keys() - methods <= released.keys(), "a new name is a promise: add it to the list"
    for name, arguments in released.items():
        ordered = arguments[: [*arguments, "*"].index("*")]
        assert today[name][: len(ordered)] == ordered, name
        assert set(arguments) - {"*"} <= set(today[name]), name


if __name__ == "__main__":
    print("\n".join(" ".join([name, *arguments]) for name, arguments in public_api().items()))
