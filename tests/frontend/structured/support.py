"""A tokenizer with markers, grammars over it, and random walks through those."""

import functools
import json
from random import Random

import numpy as np

from surefoot.core.messages import Vocabulary
from surefoot.frontend.structured import StructuredOutputsParams, compile_grammar
from surefoot.sampling.grammar import GrammarCompiler
from tests import tiny
from tests.frontend.parsers.spellings import deepseek_marker

EOS_IDS = [0, 2]
SPECIAL_MARKERS = [
    "[TOOL_CALLS]",
    "[ARGS]",
    "[THINK]",
    "[/THINK]",
    "<|python_tag|>",
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    "<|python_start|>",
    "<|tool_call|>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "<minimax:tool_call>",
    "</minimax:tool_call>",
    "<|tool_call>",
    "<tool_call|>",
    '<|"|>',
    *map(deepseek_marker, ["calls begin", "call begin", "sep", "call end", "calls end"]),
]


class Vocab:
    """Stands where a model's tokenizer does. Without `markers`, the model must spell them."""

    def __init__(self, markers, more_tokens=(), more_markers=()):
        from tokenizers import Tokenizer

        spec = json.loads(tiny.tokenizer().backend_tokenizer.to_str())
        if not markers:
            spec["added_tokens"] = [token for token in spec["added_tokens"] if token["special"]]
        self.tokenizer = Tokenizer.from_str(json.dumps(spec))
        self.tokenizer.add_special_tokens([*SPECIAL_MARKERS, *more_markers] if markers else [])
        # A lazy grammar sees only whole characters, so DeepSeek's markers need these to be spelt.
        self.tokenizer.add_tokens([*more_tokens, *([] if markers else ["\uff5c", "▁"])])
        self.size = self.tokenizer.get_vocab_size()
        self.vocabulary = Vocabulary(self.size, EOS_IDS, self.tokenizer.to_str())
        self.compiler = GrammarCompiler(self.vocabulary, self.size)
        self.texts = [self.decode([token]) for token in range(self.size)]
        self.closers = {t for t, text in enumerate(self.texts) if set(text) & set("\"']}),>")}

    def get_added_vocab(self):
        return {t.content: id for id, t in self.tokenizer.get_added_tokens_decoder().items()}

    def encode(self, text, add_special_tokens=False):
        return self.tokenizer.encode(text).ids

    def decode(self, tokens, keep=None):
        """With `keep`, as the server decodes: other special tokens are left out."""
        if keep is not None:
            added = self.tokenizer.get_added_tokens_decoder()
            tokens = [t for t in tokens if t in keep or not (t in added and added[t].special)]
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    def grammar(self, params=None, **fields):
        params = params or StructuredOutputsParams(**fields)
        return self.compiler.compile(compile_grammar(params, self.get_added_vocab())).result()

    def accepts(self, grammar, text):
        """Whether the masks let a model write this text, in any tokens, and then end."""
        if self._follows(grammar, self.encode(text)):
            return True
        output, rest = [], text
        while rest:
            fits = [t for t in self.options(grammar, output) if rest.startswith(self.texts[t])]
            if not fits:
                return False
            output.append(max(fits, key=lambda t: len(self.texts[t])))
            rest = rest.removeprefix(self.decode(output[-1:]))
        return self._follows(grammar, output)

    def options(self, grammar, output):
        mask = grammar.allowed(output)
        return list(range(self.size)) if mask is None else members(mask)

    def walk(self, grammar, random: Random, limit=600, start="", phrases=()):
        """Random allowed tokens up to an EOS, which is left out. None if there was none.

        Now and then it says as much of one of the `phrases` as is allowed.
        """
        output, planned = [], self.encode(start)
        for _ in range(limit):
            options = self.options(grammar, output)
            if phrases and not planned and random.random() < 0.2:
                planned = self.encode(random.choice(phrases))
            if planned and planned[0] in options:
                token = planned.pop(0)
            else:
                planned, enders = [], sorted(self.closers.intersection(options))
                token = random.choice(enders if enders and random.random() < 0.4 else options)
            if token in EOS_IDS:
                return output
            output.append(token)
        return None

    def follow(self, grammar, text, endings):
        """The allowed tokens of `text`, then of each of `endings` until the grammar may end.

        None if it never may.
        """
        output = []
        for piece in [text, *endings]:
            for token in self.encode(piece):
                output += [token] * (token in self.options(grammar, output))
            if EOS_IDS[0] in self.options(grammar, output):
                return output
        return None

    def _follows(self, grammar, tokens):
        masks = (grammar.allowed(tokens[:i]) for i in range(len(tokens) + 1))
        steps = zip(masks, [*tokens, EOS_IDS[0]], strict=True)
        return all(mask is None or int.from_bytes(mask, "little") >> t & 1 for mask, t in steps)


@functools.cache
def vocab(markers=True):
    return Vocab(markers)


def members(mask):
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()


def random_schema(random: Random, depth=0):
    """A schema whose instances are short, since a random model ends nothing of its own accord."""
    leaves = [
        {"type": "boolean"},
        {"type": "null"},
        {"type": "integer", "minimum": -random.randint(0, 50), "maximum": random.randint(1, 999)},
        {"type": "integer", "minimum": 0, "maximum": 60, "multipleOf": random.choice([2, 5])},
        {"type": "string", "minLength": random.randint(0, 2), "maxLength": random.randint(2, 8)},
        {"type": "string", "pattern": r"^[A-Z]{2}-\d{1,3}$"},
        {"type": "string", "format": random.choice(["date", "uuid", "ipv4"])},
        {"type": ["boolean", "null"]},
        {"enum": random.sample(["red", "café", "안녕", 'say "hi"', "🙂", 1.5, None, [1]], 3)},
        {"const": random.choice(["</tool_call>", "<think>", "a\nb", {"k": 1}])},
        {"$ref": "#/$defs/point"},
    ]
    kind = random.choice(["object"] * 3 + ["array", "anyOf", "tuple"] + ["leaf"] * depth * 6)
    if depth > 2 or kind == "leaf":
        return random.choice(leaves)
    children = [random_schema(random, depth + 1) for _ in range(random.randint(1, 3))]
    names = random.sample(["name", "city", "count", "größe", "a b", "items"], len(children))
    schema = {
        "object": closed(dict(zip(names, children, strict=True)), names[: random.randint(1, 3)]),
        "array": {"type": "array", "items": children[0], "minItems": 1, "maxItems": 2},
        "anyOf": {"anyOf": children},
        "tuple": {"type": "array", "prefixItems": children, "items": False},
    }[kind]
    point = closed({"x": {"enum": [0, 1]}, "y": {"type": "boolean"}})
    return schema if depth else schema | {"$defs": {"point": point}}


def closed(properties, required=None):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties) if required is None else required,
        "additionalProperties": False,
    }
