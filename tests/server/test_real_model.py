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
