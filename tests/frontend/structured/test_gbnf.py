"""GBNF, against Python's regular expressions."""

import re
from contextlib import suppress
from random import Random

import pytest

from surefoot.core.errors import InvalidRequest
from surefoot.frontend.structured import StructuredOutputsParams, compile_grammar
from tests.frontend.structured.support import vocab

CHARACTERS = "ab-^&~/#|.'\"\\[] \n\t\x01\x7f\x85é안🙂"
NAMES = ["start", "root-rule", "aB", "a-b", "a_b", "A-B", "1st", "r0", "_", "größe"]
REPEATS = [("", 1, 1)] * 4 + [("?", 0, 1), ("*", 0, 2), ("+", 1, 2), ("{2}", 2, 2), ("{0}", 0, 0)]
REPEATS += [("{0,2}", 0, 2), ("{1,}", 1, 3)]


class RandomGrammar:
    """Each part is its GBNF, its regex and a text that it matches."""

    def __init__(self, random):
        self.random = random
        self.names, self.rules = random.sample(NAMES, len(NAMES)), []
        body, self.regex, self.example = self.choice(2)
        self.rules.append(f"root ::= {body}")
        random.shuffle(self.rules)
        self.source = random.choice(["\n", "\r\n", ' # a "note\n\n']).join(self.rules)

    def choice(self, depth):
        options = [self.sequence(depth) for _ in range(self.random.randint(1, 2))]
        sources, regexes, examples = zip(*options, strict=True)
        bar = self.random.choice(["|", " |\n ", "\n  | "])
        return bar.join(sources), "|".join(regexes), self.random.choice(examples)

    def sequence(self, depth):
        parts = []
        for _ in range(self.random.randint(1, 2)):
            source, regex, example = self.atom(depth)
            repeat, least, most = self.random.choice(REPEATS)
            example *= self.random.randint(least, most)
            parts.append((f"{source}{repeat} ", f"(?:{regex}){repeat}", example))
        return tuple(map("".join, zip(*parts, strict=True)))

    def atom(self, depth):
        random = self.random
        kind = random.choice(["text", "text", "set", "not", "range", "any"] + ["rule"] * 2 * depth)
        text = "".join(random.sample(CHARACTERS, random.randint(kind != "text", 3)))
        match kind:
            case "text":
                return '"' + self.spell(text, '"') + '"', re.escape(text), text
            case "set":
                return f"[{self.spell(text, ']^-')}]", f"[{re.escape(text)}]", text[-1]
            case "not":
                return f"[^{self.spell(text, ']-')}]", f"[^{re.escape(text)}]", "z"
            case "range":
                low, high = min(text), max(text)
                source = f"[{self.spell(low, ']^-')}-{self.spell(high, ']')}]"
                return source, f"[{re.escape(low)}-{re.escape(high)}]", high
            case "any":
                return ".", "(?s:.)", text[0]
        source, regex, example = self.choice(depth - 1)
        if not self.names or random.random() < 0.5:
            return f"({source})", regex, example
        self.rules.append(f"{(name := self.names.pop())} ::= {source}")
        return name, regex, example

    def spell(self, text, reserved):
        def one(character):
            code = ord(character)
            forms = [f"\\U{code:08X}"] + [f"\\u{code:04x}"] * (code < 2**16)
            forms += [f"\\x{code:02x}"] * (code < 2**8) + ["\\n"] * (character == "\n")
            forms += ["\\" + character] * 2 * (character in '"\\[]-')
            return self.random.choice(forms + [character] * 4 * (character not in reserved + "\\"))

        return "".join(map(one, text))


@pytest.mark.parametrize("case", range(40))
def test_a_grammar_allows_what_its_regex_matches(case):
    random = Random(case)
    drawn = RandomGrammar(random)
    grammar = vocab().grammar(grammar=drawn.source)
    texts = [drawn.example]
    for _ in range(6):
        at = random.randint(0, len(drawn.example))
        edit = random.choice(["", *CHARACTERS])
        texts.append(drawn.example[:at] + edit + drawn.example[at + random.randint(0, 1) :])
    for text in texts:
        assert vocab().accepts(grammar, text) == bool(re.fullmatch(drawn.regex, text)), text


@pytest.mark.parametrize("case", range(10))
def test_a_damaged_grammar_compiles_or_is_refused(case):
    random = Random(case)
    for _ in range(10):
        source = RandomGrammar(random).source
        at = random.randrange(len(source))
        damage = random.choice([*'"[](){}\\|*', "::=", "{9999999999}", "\\U99999999", "\ud800", ""])
        source = source[:at] + damage + source[at + random.randint(0, 3) :]
        with suppress(InvalidRequest):
            compile_grammar(StructuredOutputsParams(grammar=source))
            assert vocab().grammar(grammar=source).allowed([])


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ('\ufeffroot ::= "a"\r\n', "a"),
        ('root\n  ::= "a"\n  "b"', "ab"),
        ("root ::= [-a]+ [a-] [^]", "-a-\n"),
        ('root ::= "a" |\nrest ::= "b"', ""),
        ('root ::= "a"+? "b"', "b"),
        ('root ::= item | "(" root ")"\nitem ::= [a-z]+ "s" | ()', "((cats))"),
    ],
)
def test_other_ways_to_write_a_grammar(source, text):
    assert vocab().accepts(vocab().grammar(grammar=source), text)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("other", "'other' on line 1"),
        ('* "a"', "nothing to repeat"),
        ('("a"', "not closed"),
        ('"a")', "closes none"),
        (r"[\d]", r"\\d"),
        (r'"\ud83c"', "not a character"),
        ("[a", "closed"),
    ],
)
def test_a_refusal_names_the_cause(body, cause):
    with pytest.raises(InvalidRequest, match=cause):
        compile_grammar(StructuredOutputsParams(grammar=f"root ::= {body}"))
