"""The public interface only grows, and on purpose: it is listed in golden/interface.txt."""

import dataclasses
import importlib
import inspect
from pathlib import Path

import typer.main

from taut.cli.app import app
from taut.lm.model import Options
from taut.lm.server.settings import ServerSettings

LISTED = Path(__file__).with_name("golden") / "interface.txt"
MODULES = ("taut", "taut.nn", "taut.potential", "taut.harness", "taut.ray_serve")
MADE_BY_TAUT = ("Model", "Reply", "PackedLinear")


def arguments(function):
    """Those after the star may come in any order."""
    shown = []
    for each in inspect.signature(function).parameters.values():
        if each.kind == each.KEYWORD_ONLY and "*" not in shown:
            shown.append("*")
        shown.append("**" * (each.kind == each.VAR_KEYWORD) + each.name + "=" * (each.default is not each.empty))
    return f"({', '.join(name for name in shown if name != 'self')})"


def python_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            if dataclasses.is_dataclass(value):
                yield f"{full}: {', '.join(field.name for field in dataclasses.fields(value))}"
            elif name in MADE_BY_TAUT or (inspect.isclass(value) and issubclass(value, Exception)):
                yield full
            else:
                yield full + arguments(value)
            for member, held in vars(value).items() if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    yield f"{full}.{member}{arguments(held) if inspect.isfunction(held) else ''}"
    yield f"options of a reply: {', '.join(Options.__annotations__)}"
    yield f"args of taut.ray_serve.build: {', '.join(field.name for field in dataclasses.fields(ServerSettings))}"


def commands(command, words):
    yield " ".join([words, *(name for each in command.params for name in each.opts + each.secondary_opts)])
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{words} {name}")


def test_it_is_what_the_list_says():
    """A change may add to the list. Whatever a release has listed must keep working."""
    assert [*python_names(), *commands(typer.main.get_command(app), "taut")] == LISTED.read_text().splitlines()
