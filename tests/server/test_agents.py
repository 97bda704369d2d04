"""Conversations in the shapes that Codex 0.177 and Claude Code 2.1 send."""

import itertools
import json
import uuid

from tests.server import scripted as script
from tests.server.helpers import FUNCTIONS, prompt_usage, streamed

INSTRUCTIONS = "The assistant answers the question, and never loses its footing. " * 8
WEATHER, TIME = FUNCTIONS
# Agents' schemas are not strict, and hold what a grammar could not.
LOOSE = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "properties": {
        "program": {"type": "string", "maxLength": 524288},
        "anything": {},
        "run": {"type": "string", "pattern": "^run_[a-z0-9-]{6,}$"},
        "labels": {"type": "object", "propertyNames": {"type": "string"}},
    },
    "additionalProperties": False,
}


def assert_each_prompt_extends_the_last(usages):
    for (earlier, _), (length, cached) in itertools.pairwise(usages):
        assert earlier <= cached < length


def test_codex_calls_tools_and_reuses_its_prompt(scripted):
    def message(role, *texts):
        parts = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": f"msg_{uuid.uuid4()}", "role": role, "content": parts}

    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "+" /.+/ "\\n"'}
    run = {"type": "function", "name": "run", "strict": False, "parameters": LOOSE}
    tools = [
        {"type": "function", "strict": False, **WEATHER},
        {"type": "function", "strict": False, **TIME},
        {"type": "custom", "name": "patch", "description": "Edits files", "format": grammar},
        {"type": "namespace", "name": "jobs", "description": "Long work", "tools": [run]},
        {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}},
        {"type": "web_search", "external_web_access": False},
    ]
    later = {"type": "function", "name": "plan", "defer_loading": True, "parameters": LOOSE}
    found = {"type": "namespace", "name": "aims", "description": "Aims", "tools": [later]}
    search = {"call_id": "search", "execution": "client", "status": "completed"}
    additions = [
        [
            {"type": "tool_search_call", "arguments": {"query": "aims"}} | search,
            {"type": "tool_search_output", "tools": [found]} | search,
        ],
        [message("developer", "You may now write files."), message("user", "And tomorrow?")],
        [],
    ]
    items = [message("developer", INSTRUCTIONS), message("developer", "No skills.", "Read only.")]
    items += [message("user", "<cwd>/work</cwd>"), message("user", "Is it sunny?")]

    usages = []
    for addition in additions:
        *events, last = streamed(
            scripted,
            "/v1/responses",
            model="first",
            input=items,
            tools=tools,
            tool_choice="auto",
            parallel_tool_calls=True,
            reasoning={"effort": "medium", "summary": "auto"},
            store=False,
            include=["reasoning.encrypted_content"],
            text={"verbosity": "low"},
            prompt_cache_key="session",
            client_metadata={"turn_id": uuid.uuid4().hex},
        )
        assert last["type"] == "response.completed"
        usages.append(prompt_usage(last["response"]))

        # Codex reads the items from these events alone.
        done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
        thought, text, *calls = done
        assert [(call["name"], json.loads(call["arguments"])) for call in calls] == script.CALLS
        items += [thought | {"encrypted_content": None}, text, *calls]
        for call in reversed(calls):
            result = {"id": f"fco_{uuid.uuid4()}", "call_id": call["call_id"], "output": "Fine"}
            items.append({"type": "function_call_output"} | result)
        items += addition
    assert_each_prompt_extends_the_last(usages)


def test_claude_code_calls_tools_and_reuses_its_prompt(scripted):
    def text(words, **fields):
        return {"type": "text", "text": words, **fields}

    cached = {"cache_control": {"type": "ephemeral"}}
    tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in FUNCTIONS]
    tools.append({"name": "Run", "description": "Runs a program", "input_schema": LOOSE})
    tools.append({"name": "Placeholder", "input_schema": {"type": "object"}, "defer_loading": True})
    turns = [
        {"role": "user", "content": [text("<reminder>Be kind</reminder>"), text("Is it sunny?")]},
        {"role": "system", "content": [text("The folder is /work.", **cached)]},
    ]

    usages = []
    for step in range(3):
        header = f"x-anthropic-billing-header: cc_version=2.1.{step}; cch={uuid.uuid4().hex[:5]};"
        with scripted.anthropic().beta.messages.stream(
            model="first",
            system=[
                text(header),
                text("You are an agent.", **cached),
                text(INSTRUCTIONS, **cached),
            ],
            messages=turns,
            tools=tools,
            metadata={"user_id": "session"},
            max_tokens=32000,
            thinking={"type": "adaptive", "display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
        ) as events:
            message = events.get_final_message()
        usages.append(prompt_usage(message.to_dict()))

        calls = message.content[2:]
        assert [(call.name, call.input) for call in calls] == script.CALLS
        # A tool that a search has found joins the list, in the middle.
        tools.insert(1, {"name": f"Found{step}", "input_schema": LOOSE, "defer_loading": True})
        contents = "Fine", [{"type": "tool_reference", "tool_name": f"Found{step}"}]
        results = [
            {"type": "tool_result", "tool_use_id": call.id, "content": content, "is_error": False}
            for call, content in zip(calls, contents, strict=True)
        ]
        turns.append({"role": "assistant", "content": message.content})
        turns.append({"role": "user", "content": [results[1], results[0] | cached]})
        turns.append({"role": "system", "content": f"This is step {step}."})
    assert_each_prompt_extends_the_last(usages)
