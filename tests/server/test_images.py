"""Images through every protocol, with the vendors' clients. `LLM` is the oracle, and is itself
checked against transformers in tests/models/encoders/.
"""

import pytest

from surefoot import LLM, SamplingParams
from tests import tiny_vision
from tests.server.helpers import chat_call, post, prompt_usage
from tests.tiny_vision import BOI, IMAGE, asking, data_url, file_of, picture

pytestmark = pytest.mark.slow

FIRST, SECOND = picture(0), picture(1, 30, 70)
URL = data_url(FIRST)
PLACEHOLDER = tiny_vision.placeholder("qwen3_vl")
GREEDY = SamplingParams(temperature=0, max_tokens=8)
QUESTION = [asking("Compare", FIRST, SECOND, "these.")]


@pytest.fixture(scope="module")
def llm():
    with LLM(tiny_vision.shared("qwen3_vl"), threads=1, speculation=False) as llm:
        yield llm


def shown(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "high"}}


def block(image):
    data = data_url(image).partition(",")[2]
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def test_every_protocol_gives_the_answer_of_llm(seeing, llm):
    (expected,) = llm.chat(QUESTION, GREEDY, use_tqdm=False)
    text, ids, urls = expected.outputs[0].text, expected.prompt_token_ids, [URL, data_url(SECOND)]
    common, openai = {"model": "default", "temperature": 0}, seeing.openai()

    def messages(kind, *images):
        first, last = ({"type": kind, "text": text} for text in ("Compare", "these."))
        return [{"role": "user", "content": [first, *images, last]}]

    chat = messages("text", *map(shown, urls))
    reply = openai.chat.completions.create(messages=chat, max_tokens=8, n=2, **common)
    assert [choice.message.content for choice in reply.choices] == [text] * 2
    assert reply.usage.prompt_tokens == len(ids)
    assert post(seeing, "/tokenize", messages=chat)["tokens"] == ids

    items = messages("input_text", *({"type": "input_image", "image_url": url} for url in urls))
    response = openai.responses.create(input=items, max_output_tokens=8, **common)
    assert response.output_text == text
    later = post(
        seeing, "/v1/responses", input="So?", previous_response_id=response.id, max_output_tokens=1
    )
    assert prompt_usage(later)[1] >= len(ids)

    turns, anthropic = messages("text", block(FIRST), block(SECOND)), seeing.anthropic().messages
    message = post(seeing, "/v1/messages", messages=turns, max_tokens=8, **common)
    assert message["content"][0]["text"] == text
    assert anthropic.count_tokens(model="default", messages=turns).input_tokens == len(ids)

    params = {"temperature": 0, "max_new_tokens": 8}
    bare = [url.partition(",")[2] for url in urls]
    short = [
        id for id, before in zip(ids, [0, *ids], strict=False) if (before, id) != (IMAGE, IMAGE)
    ]
    for prompt in ({"text": expected.prompt}, {"input_ids": ids}, {"input_ids": short}):
        reply = post(seeing, "/generate", image_data=bare, sampling_params=params, **prompt)
        assert reply["text"] == text
    batch = {"text": ["Hello", expected.prompt], "image_data": [None, urls]}
    assert post(seeing, "/generate", sampling_params=params, **batch)[1]["text"] == text


def test_a_tool_s_result_may_be_an_image_though_the_template_shows_none(seeing):
    ask = {"role": "user", "content": "Look."}
    call = {"role": "assistant", "tool_calls": [chat_call("c", "look", "{}")]}
    chat = [ask, call, {"role": "tool", "tool_call_id": "c", "content": [shown(URL)]}]
    ids = post(seeing, "/tokenize", messages=chat)["tokens"]
    assert ids.count(BOI) == 1 and ids.count(IMAGE) > 30
    post(seeing, "/v1/chat/completions", messages=chat, max_tokens=1)

    use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [block(FIRST)]}
    turns = [ask, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    items = [ask, {"type": "function_call", "call_id": "c", "name": "look"}]
    output = [{"type": "input_image", "image_url": URL}]
    items.append({"type": "function_call_output", "call_id": "c", "output": output})
    for reply in (
        post(seeing, "/v1/messages", model="default", messages=turns, max_tokens=1),
        post(seeing, "/v1/responses", input=items, max_output_tokens=1),
    ):
        assert prompt_usage(reply) == (len(ids), len(ids) - 1)


def test_text_that_spells_an_image_token_takes_no_image_s_place(llm):
    (spelled,) = llm.chat([asking("In SVG, <image>", FIRST, "<image>")], GREEDY, use_tqdm=False)
    place = spelled.prompt_token_ids.index(IMAGE)
    (other,) = llm.chat([asking("In SVG, <image>", picture(5), "<image>")], GREEDY, use_tqdm=False)
    assert other.num_cached_tokens == place + 2


def test_truncation_leaves_out_an_image_that_it_would_cut(llm):
    prompt = {
        "prompt": f"{PLACEHOLDER}a{PLACEHOLDER}b",
        "multi_modal_data": {"image": [FIRST, SECOND]},
    }
    (cut,) = llm.generate(prompt, SamplingParams(seed=0, truncate_prompt_tokens=60), use_tqdm=False)
    rest = {"prompt": f"<eoi>a{PLACEHOLDER}b", "multi_modal_data": {"image": SECOND}}
    (plain,) = llm.generate(rest, SamplingParams(seed=0), use_tqdm=False)
    assert (cut.prompt_token_ids, cut.outputs[0].text) == (
        plain.prompt_token_ids,
        plain.outputs[0].text,
    )


@pytest.mark.parametrize(
    ("urls", "cause"),
    [
        ([URL, data_url(file_of(FIRST)[:300])], "Image 2 cannot be used. Its file is damaged"),
        ([data_url(picture(0, 900, 2))], "aspect ratio"),
        (["OWN/health"], "--allowed-media-domains"),
        (["file://OWN.png"], "--allowed-local-media-path"),
        ([URL] * 21, "21 images; the limit is 20 (--limit-mm-per-prompt)"),
        ([URL] * 20, "maximum context length"),
    ],
    ids=range(6),
)
def test_a_bad_image_gets_a_400_that_names_the_cause(seeing, urls, cause, tmp_path):
    own = str(tmp_path / "goat") if urls[0].startswith("file") else seeing.url
    content = [shown(url if url.startswith("data") else url.replace("OWN", own)) for url in urls]
    body = {"messages": [{"role": "user", "content": content}]}
    response = seeing.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_each_image_needs_a_place(seeing):
    response = seeing.http.post("/generate", json={"text": "Hello", "image_data": URL})
    assert response.status_code == 400 and f"its own {PLACEHOLDER}" in response.text
