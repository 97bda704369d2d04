import json
from functools import partial

import pytest

from tests.servers import launch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.slow
def test_a_real_model_gives_each_client_the_same_answer():
    with launch(MODEL, "--max-model-len", 256, "--threads", 1) as server:
        gpt, greedy = server.openai(), {"model": MODEL, "extra_body": {"temperature": 0}}
        chunks = gpt.chat.completions.create(
            messages=QUESTION, max_tokens=12, stream=True, **greedy
        )
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        response = gpt.responses.create(input=QUESTION, max_output_tokens=12, **greedy)
        message = server.anthropic().messages.create(messages=QUESTION, max_tokens=12, **greedy)

    assert "Paris" in text
    assert response.output_text == message.content[0].text == text


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model", "modes"),
    [
        ("ibm-granite/granite-3.1-1b-a400m-instruct", [False]),
        ("HuggingFaceTB/SmolLM3-3B", [False, True]),
    ],
)
def test_a_real_model_calls_a_tool_and_reads_its_result(model, modes):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    weather = {"name": "get_weather", "description": "The weather in a city.", "parameters": city}
    flags = "--max-model-len", 1024, "--quantization", "int8", "--threads", 1
    with launch(model, *flags) as server:
        for thinks in modes:
            ask = partial(
                server.openai().chat.completions.create,
                model=model,
                tools=[{"type": "function", "function": weather}],
                temperature=0,
                max_tokens=160,
                timeout=600,
                extra_body={"chat_template_kwargs": {"enable_thinking": thinks}}
                | ({"thinking_token_budget": 64} if thinks else {}),
            )
            messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
            first = ask(messages=messages).choices[0].message
            assert bool(getattr(first, "reasoning", "")) == thinks
            [call] = first.tool_calls
            assert json.loads(call.function.arguments) == {"city": "Oslo"}

            result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
            second = ask(messages=[*messages, first, result]).choices[0].message
            assert "17" in second.content and not second.tool_calls
            assert "think>" not in f"{first.content}{second.content}"
