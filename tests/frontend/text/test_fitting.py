import functools
import itertools
import json
import random
import re

import pytest

from surefoot.frontend.text.template import Chat, ChatRenderer
from tests import tiny
from tests.frontend.parsers.spellings import SPELLINGS, TEMPLATES
from tests.frontend.text import templates

TOOLS = [{"type": "function", "function": {"name": "look_up"}}]
each_template = pytest.mark.parametrize("template", templates.ALL.values(), ids=templates.ALL)


@functools.cache
def renderer():
    return ChatRenderer(tiny.tokenizer())


def render(template, messages, tools=None, **options):
    return renderer().render(Chat(messages, tools, template, **options))


def say(role, content):
    return {"role": role, "content": content}


def calls(*pairs):
    made = [{"id": id, "function": {"name": "look_up", "arguments": text}} for id, text in pairs]
    return {"role": "assistant", "tool_calls": made}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def random_turns(rng):
    """Each turn's messages, and their texts in the order in which a prompt must have them."""
    words = (f"w{number}w" for number in itertools.count())
    for turn in range(rng.randint(1, 5)):
        messages, texts = [], []
        if (turn or rng.random() < 0.2) and rng.random() < 0.5:
            asked = [next(words) for _ in range(rng.randint(1, 3))]
            spellings = ['{"key": "%s"}', '{"key": "%s', '["%s"]']
            messages.append(calls(*((f"call_{w * 8}", rng.choice(spellings) % w) for w in asked)))
            results = [result(f"call_{w * 8}", f"{w}r") for w in asked if rng.random() < 0.8]
            texts += [each["content"] for each in results]
            messages += rng.sample(results, len(results))
        elif turn:
            texts.append(rng.choice(["", next(words), next(words)]))
            messages.append(say("assistant", texts[-1]))
        roles = ["user"] * 4 + ["system", "developer", "assistant", "tool", "critic"]
        for role in rng.choices(roles, k=rng.randint(not messages, 3)):
            texts.append(next(words))
            messages.append(result("lost", texts[-1]) if role == "tool" else say(role, texts[-1]))
        yield messages, list(filter(None, texts))


def check_conversation(template, seed, is_stable=True):
    rng = random.Random(seed)
    tools = rng.choice([TOOLS, None])
    messages, texts, earlier = [], [], ""
    for more_messages, more_texts in random_turns(rng):
        last_text = texts[-1] if texts else ""
        messages, texts = messages + more_messages, texts + more_texts
        prompt = render(template, messages, tools)

        assert not tools or "look_up" in prompt
        assert all(word in prompt for word in re.findall(r"w\d+w", json.dumps(messages)))
        if is_stable or tools:
            places = [prompt.find(text) for text in texts]
            assert places == sorted(places) and -1 not in places
            assert prompt.startswith(earlier[: earlier.find(last_text) + len(last_text)])
        earlier = prompt


@each_template
def test_any_conversation_reaches_the_prompt_and_its_start_never_changes(template):
    for seed in range(60):
        # Where all that it gets is plain chat, this template is left to move the system message.
        check_conversation(template, seed, is_stable=template != templates.SHORT_IDS)


def check_tool_loop(template, seed):
    """As an agent works: it thinks and calls, and its client adds reminders to the results."""
    rng = random.Random(seed)
    messages = [say("system", "Help"), say("developer", "Be brief"), say("user", "Go")]
    messages.append(say("system", "w0w"))
    for step in range(1, 5):
        earlier, last_text = render(template, messages, TOOLS), messages[-1]["content"]
        ids = [f"call_{step}{index}" for index in range(rng.randint(1, 2))]
        messages.append(calls(*((id, '{"key": "a"}') for id in ids)) | {"reasoning": f"Hm {step}"})
        messages += [result(id, f"w{id}w") for id in ids]
        messages += [say("system", f"w{step}w")] * rng.randint(0, 1)
        kept = earlier[: earlier.index(last_text) + len(last_text)]
        assert render(template, messages, TOOLS).startswith(kept)


@each_template
def test_a_loop_of_calls_only_adds_to_the_prompt(template):
    for seed in range(8):
        check_tool_loop(template, seed)


@pytest.mark.parametrize("name", ["silent", "short-ids", "one-call", "mapping", "lenient"])
def test_what_a_template_takes_is_rendered_as_transformers_renders_it(name):
    messages = [say("system", "Be brief"), say("user", "Hi"), say("assistant", "Yes?")]
    messages.append(say("user", "Bye"))
    assert render(templates.ALL[name], messages) == tiny.tokenizer().apply_chat_template(
        messages, chat_template=templates.ALL[name], tokenize=False, add_generation_prompt=True
    )


def test_instructions_and_repeated_turns_are_merged_for_strict_turns():
    roles = ["system", "developer", "user", "user", "assistant", "assistant", "system", "user"]
    messages = [say(role, text) for role, text in zip(roles, "abcdefgh", strict=True)]
    assert render(templates.ALTERNATING, messages) == (
        "<user>a\n\nb\n\nc\n\nd<assistant>e\n\nf<user>g\n\nh<assistant>"
    )


def test_arguments_that_were_cut_off_reach_a_template_that_walks_them():
    messages = [say("user", "Go"), calls(("1", '{"room": "ha')), result("1", "Bad JSON")]
    assert '<invalid_json={"room": "ha>' in render(templates.MAPPING, messages)


@pytest.mark.parametrize("ids", [("call_" + "a" * 24, "call_" + "a" * 23 + "b"), ("", "")])
def test_ids_are_shortened_and_each_result_keeps_its_call(ids):
    asked = calls((ids[0], '{"n": 1}'), (ids[1], '{"n": 2}'))
    messages = [say("user", "Go"), asked, result(ids[0], "1"), result(ids[1], "2")]
    prompt = render(templates.SHORT_IDS, messages)

    called = dict(re.findall(r'<call (\w{9}) {"n": (\d)}>', prompt))
    assert len(called) == 2 and called == dict(re.findall(r"<result (\w{9}) (\d)>", prompt))


def test_parallel_calls_are_split_for_a_template_that_takes_one():
    asked = calls(("a", '{"n": 1}'), ("b", '{"n": 2}'))
    prompt = render(
        templates.ONE_CALL, [say("user", "Go"), asked, result("b", "2"), result("a", "1")]
    )
    assert prompt == (
        '<user>Go<assistant><call look_up {"n": 1}><tool>1'
        '<assistant><call look_up {"n": 2}><tool>2<assistant>'
    )


def test_results_take_the_places_of_their_calls():
    asked = calls(*((id, f'{{"n": "{id}"}}') for id in "abc"))
    messages = [say("user", "Go"), asked, result("c", "C"), say("user", "Hurry"), result("a", "A")]
    assert render(templates.MAPPING, messages).endswith(
        "<n=a><n=b><n=c><tool>A<tool><tool>C<user>Hurry<assistant>"
    )


def test_tools_calls_and_results_are_text_for_a_template_without_them():
    messages = [say("user", "Go"), calls(("a", "")), result("a", "Found")]
    prompt = render(templates.SILENT, messages, TOOLS)
    assert prompt.startswith('<system>You can call these tools:\n{"name": "look_up"}\n')
    assert prompt.endswith(
        '<assistant>{"name": "look_up", "arguments": {}}<user>Result of look_up:\nFound<assistant>'
    )
    assert render(templates.SILENT, messages, TOOLS, describe_tools=False).startswith("<user>Go")


@pytest.mark.parametrize(
    ("name", "mention"),
    [("lfm2", "List of tools: ")]
    + [(name, TEMPLATES[name]) for name in ("granite", "hermes", "deepseek_v3", "deepseek_v31")],
)
def test_a_model_sees_its_earlier_calls_as_it_writes_them(name, mention):
    template = f"{{# {mention} #}}{templates.SILENT}"
    messages = [say("user", "Go"), calls(("a", '{"n": 1, "s": "x"}'), ("b", ""))]
    written = SPELLINGS[name]([("look_up", {"n": 1, "s": "x"}), ("look_up", {})])
    assert "<assistant>" + written.replace("'", '"') in render(template, messages)


@pytest.mark.parametrize("name", ["deepseek_v3", "deepseek_v31"])
def test_deepseek_is_asked_for_calls_in_its_own_form(name):
    prompt = render(f"{{# {TEMPLATES[name]} #}}{templates.SILENT}", [say("user", "Go")], TOOLS)
    assert SPELLINGS[name]([("tool_name", {"parameter": "value"})]) in prompt


def test_a_call_that_is_written_as_text_keeps_its_thinking():
    messages = [say("user", "Go"), calls(("a", "")) | {"reasoning": "Hm."}, result("a", "Found")]
    prompt = render("{# <think> <tool_call> #}" + templates.SILENT, messages)
    assert "<assistant><think>\nHm.\n</think>\n<tool_call>" in prompt
    assert "Hm." not in render(templates.SILENT, messages)


def test_text_before_a_call_joins_the_thinking_if_the_template_cannot_show_both():
    asked = calls(("a", "")) | {"reasoning": "Hm.", "content": "Wait."}
    messages = [say("user", "Go"), asked, result("a", "Found")]
    assert "analysis<|message|>Hm.\n\nWait.<|end|>" in render(templates.CHANNELS, messages)
    assert "<assistant>Hm.Wait.<call" in render(templates.RECENT_THINKING, messages)


def test_a_default_becomes_text_if_the_template_needs_that():
    parameters = {"properties": {"n": {"enum": [1, 2], "default": 2}, "any": True}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert " default 2" in render(templates.CHANNELS, [say("user", "Go")], tools)
    assert '"default": 2' in render(templates.ONE_CALL, [say("user", "Go")], tools)


@pytest.mark.parametrize(
    ("template", "variables", "shown"),
    [
        ("{{ reasoning_effort }}{# <|channel|> #}", {"reasoning_effort": "none"}, "low"),
        ("{{ reasoning_effort }}{# <|channel|> #}", {"reasoning_effort": "max"}, "high"),
        ("<{{ reasoning_strength }}>", {"reasoning_effort": "max"}, "<xhigh>"),
        ("{{ 0 if not thinking is defined else thinking }}", {"enable_thinking": True}, "True"),
    ],
)
def test_settings_for_thinking_get_the_templates_own_names(template, variables, shown):
    assert render(template, [say("user", "Go")], chat_template_kwargs=variables) == shown


@pytest.mark.parametrize(
    ("asked", "given"),
    [("minimal", "low"), ("medium", "medium"), ("high", "xhigh"), ("max", "xhigh"), ("none",) * 2],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest(asked, given):
    template = (
        "{% if reasoning_effort | default('low') not in ('none', 'low', 'medium', 'xhigh') %}"
        "{{ raise_exception('No') }}{% endif %}{{ reasoning_effort }}"
    )
    options = {"chat_template_kwargs": {"reasoning_effort": asked}}
    assert render(template, [say("user", "Go")], **options) == given


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content", "thinking"])
def test_earlier_reasoning_is_under_every_key_that_templates_read(key):
    message = say("assistant", "Yes") | {"reasoning": "Because"}
    assert render("{{ messages[-1].KEY }}".replace("KEY", key), [message]) == "Because"


def test_a_role_is_kept_if_the_template_can_show_it():
    messages = [say("developer", "a"), say("critic", "b")]
    assert render(templates.ONE_CALL, messages) == "<system>a<critic>b<assistant>"
    assert render(templates.ONE_CALL + "{# 'developer' #}", messages).startswith("<developer>a")
    assert render(templates.SILENT, messages) == "<system>a<user>critic: b<assistant>"


@each_template
def test_a_final_message_is_still_continued(template):
    messages = [say("system", "Be brief"), say("assistant", "Well"), say("assistant", "The sky")]
    prompt = render(template, messages, continue_final_message=True)
    assert "Be brief" in prompt and prompt.endswith("The sky")


def test_a_template_that_cannot_be_probed_gets_the_conversation_as_it_is():
    template = "{{ greeting + '!' }}" + templates.ONE_CALL
    prompt = render(template, [say("system", "a")], chat_template_kwargs={"greeting": "Hi"})
    assert prompt == "Hi!<system>a<assistant>"
