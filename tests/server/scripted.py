"""A model that always says the same: a thought, some text and two tool calls."""

import copy

from tests import tiny

CONTEXT = 4096  # Room for an agent's tools.
THOUGHT = "Hmm, the weather."
TEXT = "Let me look."
CALLS = [("get_weather", {"city": "Zürich"}), ("get_time", {})]

# It shows its variables.
TEMPLATE = "{{ mood }}/{{ reasoning_effort }}/{{ enable_thinking }}|" + tiny.CHAT_TEMPLATE

# Each piece is one token.
PIECES = [
    *("<think>", "Hmm, ", "the weather.", "</think>", "Let me", " look", ".<tool_"),
    *('call>\n{"name": "get_', 'weather", "arguments": {"ci', 'ty": "Zürich"}}\n</tool_call>'),
    *("\n<tool_call>\n", '{"name": "get_time", "arguments": {}}\n', "</tool_call>", tiny.EOS),
]


def build(folder, pieces=PIECES, special=()):
    """The model maps each piece to the next.

    A piece that comes twice prefers its first successor, until a presence penalty of 2 bars that.
    """
    from safetensors.torch import load_file, save_file

    tokenizer = copy.deepcopy(tiny.tokenizer())
    added = tokenizer.add_tokens(list(special), special_tokens=True)
    added += tokenizer.add_tokens([piece for piece in pieces if piece not in tokenizer.vocab])
    tiny.build(folder, vocab_padding=added, context=CONTEXT)
    tokenizer.save_pretrained(folder)

    file = folder / "model.safetensors"
    weights = {name: tensor.clone().zero_() for name, tensor in load_file(file).items()}
    weights["model.norm.weight"] += 1
    embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    embedding[:, 0] = 1  # Any other token leads to the first piece.
    tokens, place = tokenizer.convert_tokens_to_ids(pieces), 0
    for index, token in enumerate(tokens):
        head[token, place] = 10 - tokens[: max(index - 1, 0)].count(tokens[index - 1]) / 16
        place = tokens.index(token) + 1
        embedding[token, 0], embedding[token, place] = 0, 1
    # Where a grammar forbids the script, the model closes each string, array and object at once.
    head[tokenizer.convert_tokens_to_ids(list('"]}'))] = 1
    file.unlink()
    save_file(weights, file, metadata={"format": "pt"})
    return folder
