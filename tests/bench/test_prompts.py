import json
from collections import Counter

import pytest

from surefoot.bench.prompts import PromptSource
from surefoot.bench.workload import Workload
from surefoot.system.prompt_files import Prompt, read_prompts, user


class Characters:
    def tokenize(self, text):
        return list(map(ord, text))

    def detokenize(self, tokens):
        return "".join(map(chr, tokens))


def one_round(prompts, **settings):
    return PromptSource(prompts, seed=0).next_round(Workload(**settings), Characters())


def prompt(category, text):
    return Prompt([user(text)], category=category)


def test_the_users_side_of_a_files_conversations_is_sent(tmp_path):
    chat = [user("One?"), {"role": "assistant", "content": "Yes."}, user([{"text": "Two?"}])]
    records = [{"category": "qa", "turns": ["Où?", "Why?"]}, {"system": "Hush.", "messages": chat}]
    (path := tmp_path / "prompts.json").write_text(json.dumps(records))
    sent = one_round(read_prompts(path), streams=2, turns=2)
    assert sorted((c.category, c.system, c.turns) for c in sent) == [
        ("qa", None, ["Où?", "Why?"]),
        ("uncategorized", "Hush.", ["One?", "Two?"]),
    ]
    sent = one_round(read_prompts(path), streams=2, api="completions")
    assert sorted(c.turns for c in sent) == [["Hush.\n\nOne?"], ["Où?"]]


def test_prompts_spread_over_categories_and_never_repeat():
    sizes = {"large": 40, "medium": 5, "small": 3}
    prompts = [prompt(name, f"{name} {n}") for name, size in sizes.items() for n in range(size)]
    conversations = one_round(prompts * 2, streams=500)
    assert Counter(c.category for c in conversations[:9]) == dict.fromkeys(sizes, 3)
    assert Counter(c.category for c in conversations) == sizes | {"generated": 452}
    assert len({c.turns[0] for c in conversations}) == 500


@pytest.mark.parametrize("length", [1, 2, 9, 10, 11, 512])
def test_an_exact_length_is_exact(length):
    (conversation,) = one_round([prompt("qa", "0123456789")], prompt_tokens=length)
    assert len(conversation.token_ids) == length


def test_a_cap_keeps_both_ends_and_leaves_short_prompts():
    prompts = [prompt("long", "0123456789"), prompt("short", "abc")]
    assert {c.turns[0] for c in one_round(prompts, streams=2, max_prompt_tokens=5)} == {
        "01289",
        "abc",
    }
