"""The public surface, as surface.txt pins it. Add lines there, but never change or remove one."""

import enum
import inspect
import re
from pathlib import Path
from typing import is_typeddict

import msgspec

import surefoot
from surefoot.cli.main import COMMANDS, HELP_FLAGS, command_module
from surefoot.options.option import as_flag
from surefoot.server.app import ROUTES

ROOT = Path(__file__).parents[1]


def parameters(function):
    """As in a signature, without the types."""
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    text = str(inspect.Signature([each for each in bare if each.name != "self"]))
    return re.sub(r"<([\w.]+): \d+>", r"\1", text)


def python_names():
    classes = {name: getattr(surefoot, name) for name in surefoot.__all__}
    classes["RequestMetrics"] = inspect.get_annotations(surefoot.RequestOutput)["metrics"]
    for name, kind in classes.items():
        if issubclass(kind, Exception):
            yield f"{name} is a {' and a '.join(base.__name__ for base in kind.__bases__)}"
            yield from (f"{name}.{attribute}" for attribute in vars(kind("")))
        elif issubclass(kind, enum.Enum):
            yield from (f"{name}.{member.name} = {member.value}" for member in kind)
        elif is_typeddict(kind):
            yield from (f"{name}.{key}" for key in inspect.get_annotations(kind))
        else:
            yield from members(name, kind)


def members(name, kind):
    arguments = inspect.signature(kind).parameters.values()
    if fields := inspect.get_annotations(kind):
        for field in arguments:
            default = "" if field.default is field.empty else f" = {field.default}"
            yield f"{name}.{field.name}{default}"
    else:
        yield name + parameters(kind)
    assigned = re.findall(r"self\.([a-z]\w*)(?::.*)? = ", inspect.getsource(kind))
    for member in sorted({*dir(kind), *assigned} - fields.keys()):
        if not member.startswith("_"):
            value = getattr(kind, member, None)
            waits = "async " * (
                inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value)
            )
            yield f"{waits}{name}.{member}{parameters(value) if callable(value) else ''}"


def command_lines():
    yield from COMMANDS
    options = {name: command_module(name).COMMAND.options for name in COMMANDS}
    shared, bench = options["serve"], options.pop("bench")
    for command, own in options.items():
        for spelling, option in own.items():
            if spelling.startswith("-"):
                yield f"{spelling} is {as_flag(option.name)}"
            else:
                yield as_flag(spelling) if spelling in shared else f"{command} {as_flag(spelling)}"
    yield from (f"--speculative-config.{key}" for key in shared["speculative_config"].keys)
    negated = [f"no_{name}" for name, option in bench.items() if option.kind is bool]
    yield from (f"bench {as_flag(name)}" for name in (*HELP_FLAGS, *bench, *negated))


def variables():
    source = "".join(path.read_text() for path in (ROOT / "src/surefoot").rglob("*.py"))
    return sorted(set(re.findall(r'"((?:SUREFOOT|VLLM)_[A-Z_]+)"', source)))


def routes():
    for route in ROUTES:
        fields = msgspec.structs.fields(route.body) if route.body else ()
        for path in route.paths:
            if re.match(r"/page/(?!page\.)", path):  # Only the chat page's own script asks for it.
                continue
            yield f"{' or '.join(route.methods)} {path}"
            yield from (f"{path} {field.name}" for field in fields)


def test_the_surface_is_as_pinned():
    present = {*python_names(), *command_lines(), *variables(), *routes()}
    pinned = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    assert not pinned - present, "these are public, and must keep working"
    assert not present - pinned, "make these private, or else document and pin them"


def words_in(*pages):
    """Those that are set as code."""
    text = "".join((ROOT / "docs" / f"{page}.md").read_text() for page in pages)
    code = " ".join(re.findall(r"`([^`]+)`", re.sub(r"(?s)```.*?```", "", text)))
    return set(re.findall(r"(?:[\w/-]|\{id\})+(?:\.(?:json|js|css)\b)?", code))


def test_the_surface_is_documented():
    names = {re.match(r"(?:async )?([\w.]+)", line)[1].split(".")[-1] for line in python_names()}
    assert not names - words_in("python")

    written = {word.replace("--no-", "--") for word in words_in("cli", "migrating", "training")}
    used = {word for line in command_lines() for word in re.split(r"[ .]", line)} - {"is"}
    assert not {word.replace("--no-", "--") for word in used} - written
    assert not set(variables()) - words_in("cli")

    parts = {line.split()[-1] for line in routes()}
    assert not parts - words_in("http")
