"""Markdown into the page's tree of elements."""

import re
from random import Random

import pytest

from surefoot.server.page.markdown import MAX_DEPTH, render
from surefoot.server.page.routes import MAX_MARKDOWN_LENGTH

PIECES = [
    *("\n", "\n", "\n\n", "\r\n", "word ", "  ", "    ", "- ", "1. ", "2. ", "> ", "# ", "---"),
    *("```", "```py\n", "`", "**", "*", "~~", "|a|b|\n|:-:|--:|\n", "|", "&lt;", "\\", "\0", "="),
    *("[a](https://a.test)", "[b](/flush_cache)", "[c](javascript:f())", "<http://a.test>"),
    *("![d](https://a.test/d.png)", "![e](data:image/png;base64,AA)", "<script>", "<img src=x>"),
]
TAGS = """p h1 h2 h3 h4 h5 h6 ul ol li blockquote pre code hr br em strong s a
    table thead tbody tr th td"""
ATTRIBUTES = {"href", "title", "target", "rel", "class", "start", "data-language"}


def random_text(case):
    return "".join(Random(case).choices(PIECES, k=40))


def elements(nodes, depth=1):
    for node in nodes:
        if not isinstance(node, str):
            yield depth, node
            yield from elements(node[2], depth + 1)


@pytest.mark.parametrize(
    ("text", "block"),
    [
        ("a\n**b**", ("p", {}, ["a", ("br", {}, []), ("strong", {}, ["b"])])),
        ("```py x\n  a < b\n", ("pre", {"data-language": "py"}, ["  a < b"])),
        ("3. `a`", ("ol", {"start": "3"}, [("li", {}, [("code", {}, ["a"])])])),
        ("<b>&amp;</b> snake_case_name", ("p", {}, ["<b>&</b> snake_case_name"])),
    ],
)
def test_what_a_text_gives(text, block):
    assert render(text).blocks == [block]


def test_nothing_in_a_tree_runs_loads_or_calls_this_server():
    found = [node for case in range(300) for _, node in elements(render(random_text(case)).blocks)]
    assert {"a", "pre", "table"} <= {tag for tag, _, _ in found} <= set(TAGS.split())
    for _, attributes, _ in found:
        assert attributes.keys() <= ATTRIBUTES
        assert re.match("https?://", attributes.get("href", "http://"))


def test_a_growing_text_can_be_parsed_from_its_stable_lines_on():
    skipped = 0
    for case in range(100):
        text, random, stable, skip = random_text(case), Random(case), [], 0
        for end in [*sorted(random.sample(range(len(text)), 15)), None]:
            rendering = render("\n".join(re.split(r"\r\n?|\n", text[:end])[skip:]))
            blocks = stable + rendering.blocks
            stable += rendering.blocks[: rendering.stable_blocks]
            skip += rendering.stable_lines
        assert blocks == render(text).blocks, text
        skipped += skip
    assert skipped > 100


def test_nesting_is_bounded():
    blocks = render("*a " * 2000 + "b* " * 2000).blocks
    assert max(depth for depth, _ in elements(blocks)) == MAX_DEPTH


def test_a_text_over_the_limit_is_refused(server):
    for length, status in [(MAX_MARKDOWN_LENGTH, 200), (MAX_MARKDOWN_LENGTH + 1, 400)]:
        assert server.http.post("/page/markdown", json={"text": "a" * length}).status_code == status
