"""Writes the tables of options in docs/cli.md and docs/migrating.md, from their declarations."""

import re
from collections import defaultdict
from pathlib import Path

from surefoot.cli.command import default_text, flag_usage
from surefoot.cli.main import COMMANDS, command_module
from surefoot.options.option import Option, as_flag, ungrouped
from surefoot.options.table import ENGINE
from surefoot.options.unsupported import MISSING, NO_EFFECT, NO_EFFECT_VARIABLES

PAGES = [Path(__file__).parents[1] / "docs" / name for name in ("cli.md", "migrating.md")]


def table(*rows: tuple[str, ...]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def flags(spellings: list[str]) -> str:
    return ", ".join(f"`{as_flag(spelling)}`" for spelling in spellings)


def row(option: Option) -> tuple[str, ...]:
    others = [flags([spelling]) for spelling in option.also.split()]
    for spelling, (on, _) in option.switches.items():
        others.append(flags([spelling]) + ("" if option.kind is bool else f" ({on})"))
    return f"`{flag_usage(option)}`", default_text(option), option.help, ", ".join(others)


def options() -> str:
    groups, users = {}, defaultdict(list)
    for name in COMMANDS:
        for title, group in command_module(name).COMMAND.groups.items():
            groups[title] = group
            users[title].append(f"`{name}`")
    sections = [
        f"### {title}\n\nFor {', '.join(users[title])}.\n\n"
        + table(("Option", "Default", "Meaning", "Also"), *map(row, groups[title]))
        for title in sorted(groups, key=lambda title: -len(users[title]))
    ]
    return "\n\n".join(sections)


def by_reason(options: list[Option], attribute: str) -> list[tuple[str, str]]:
    spellings = defaultdict(list)
    for option in options:
        spellings[getattr(option, attribute)] += option.spellings
    return [(capitalized(reason), flags(names)) for reason, names in spellings.items()]


def capitalized(text: str) -> str:
    return text[0].upper() + text[1:]


def no_effect() -> str:
    rows = by_reason(NO_EFFECT, "no_effect")
    for option in ungrouped(ENGINE) + MISSING:
        if values := ", ".join(f"`{value}`" for value in option.no_effect_values):
            rows.append((capitalized(option.no_effect), f"{flags([option.name])} with {values}"))
    rows += [(capitalized(why), f"`{name}`") for name, why in NO_EFFECT_VARIABLES.items()]
    return table(("Why", "Flags"), *rows)


def missing() -> str:
    return table(("Missing", "Flags"), *by_reason(MISSING, "missing"))


def updated(page: str) -> str:
    """The page, with what lies between each pair of markers written anew."""
    parts = {"options": options, "no effect": no_effect, "missing": missing}
    marked = r"(?s)(<!-- From scripts/option_docs.py: (.+?) -->\n).*?(<!-- End -->)"
    return re.sub(marked, lambda found: f"{found[1]}{parts[found[2]]()}\n{found[3]}", page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(updated(path.read_text()))
