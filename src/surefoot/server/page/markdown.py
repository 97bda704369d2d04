"""Markdown as a tree of elements. The page builds it node by node, and never parses HTML."""

import re
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from markdown_it import MarkdownIt
from markdown_it.token import Token

# Text, or an element's tag, attributes and children.
Node: TypeAlias = "str | tuple[str, dict[str, str], list[Node]]"

MAX_DEPTH = 32  # Deeper elements give only their content.

# With raw HTML off, it stays text.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_LINKABLE = re.compile("https?://|mailto:", re.IGNORECASE)


class Rendering(NamedTuple):
    """Appended text cannot change the first `stable_blocks`, which span `stable_lines`.

    So the page need not send those lines again while a reply grows. Only a link that is defined
    apart from its use needs the whole text.
    """

    blocks: list[Node]
    stable_blocks: int
    stable_lines: int


def render(text: str) -> Rendering:
    tokens = _PARSER.parse(text)
    starts = [token.map[0] for token in tokens if token.level == 0 and token.map]
    # The last block may yet join the one before, as when "2" becomes a list's "2. ".
    stable = max(len(starts) - 2, 0)
    return Rendering(_nodes(tokens, 0), stable, starts[stable] if stable else 0)


def _nodes(tokens: Iterable[Token], depth: int) -> list[Node]:
    open_elements: list[list[Node]] = [[]]  # The children of each.
    for token in tokens:
        siblings, level = open_elements[-1], depth + len(open_elements)
        if token.nesting < 0:
            open_elements.pop()
        elif token.nesting == 0:
            siblings += _leaf(token, level - 1)
        elif token.hidden or level > MAX_DEPTH:  # The paragraphs of a tight list are hidden.
            open_elements.append(siblings)
        else:
            open_elements.append([])
            siblings.append((token.tag, _attributes(token), open_elements[-1]))
    return open_elements[0]


def _leaf(token: Token, depth: int) -> list[Node]:
    match token.type:
        case "inline":
            return _nodes(token.children or (), depth)
        case "image":  # As a link, since to show it would load it.
            source = str(token.attrs["src"])
            return [("a", _link(source), [token.content or source])]
        case "fence" | "code_block":
            language = "".join(token.info.split()[:1])
            return [("pre", {"data-language": language}, [token.content.removesuffix("\n")])]
        case "code_inline":
            return [("code", {}, [token.content])]
        case "softbreak" | "hardbreak" | "hr":  # In a chat, as in a poem, a line break is meant.
            return [(token.tag, {}, [])]
    return [token.content] if token.content else []


def _attributes(token: Token) -> dict[str, str]:
    match token.attrs:
        case {"href": str(url)}:
            return _link(url)
        case {"start": start}:
            return {"start": str(start)}
        case {"style": str(style)}:  # A table's cell. The page's policy forbids inline styles.
            return {"class": style.removeprefix("text-align:")}
    return {}


def _link(url: str) -> dict[str, str]:
    if not _LINKABLE.match(url):
        return {}
    return {"href": url, "title": url, "target": "_blank", "rel": "noopener noreferrer"}
