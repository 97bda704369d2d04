"""The routes that describe the model and its tokens."""

import surefoot
from tests.server.helpers import post
from tests.server.scripted import CONTEXT, TEMPLATE


def test_models_are_listed_under_each_name(scripted):
    models = scripted.openai().models.list().data
    assert [(model.id, model.max_model_len) for model in models] == [
        ("first", CONTEXT),
        ("second", CONTEXT),
    ]
    assert scripted.http.get("/version").json() == {"version": surefoot.__version__}


def test_tokens_are_the_tokenizers(server, tokenizer):
    text = "안녕하세요, café<|im_end|>" * 100  # More than the context holds.
    for prefix in ("", "/v1"):
        reply = post(server, f"{prefix}/tokenize", prompt=text, return_token_strs=True)
        assert reply["tokens"] == tokenizer.encode(text)
        assert reply["token_strs"] == tokenizer.tokenize(text)
        assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 512)
        back = post(server, f"{prefix}/detokenize", tokens=reply["tokens"])
        assert back == {"prompt": text, "text": text}


def test_the_tokenizer_is_described_with_the_template_in_force(scripted, tokenizer):
    info = scripted.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == (tokenizer.eos_token, TEMPLATE)
    assert info["added_tokens_decoder"][str(tokenizer.eos_token_id)] == tokenizer.eos_token
    assert info["tokenizer_class"]
