import json
import shutil

import pytest

from surefoot import CheckpointError, ConfigError
from surefoot.frontend.text.model_text import load_texts
from surefoot.options.args import engine_config
from tests import tiny
from tests.frontend.helpers import sentencepiece


def config(**keywords):
    return engine_config({"model": "m"} | keywords)


@pytest.fixture
def model(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def test_defaults_and_eos_ids_come_from_the_generation_config(model):
    stored = {"temperature": 0.6, "max_new_tokens": 9, "top_p": 7, "eos_token_id": [0, 1]}
    (model / "generation_config.json").write_text(json.dumps(stored))

    def texts(**keywords):
        return load_texts(config(model=model, **keywords))

    assert texts().eos_token_ids == {0, 1, tiny.EOS_ID}
    assert texts().sampling_defaults == {"temperature": 0.6, "max_tokens": 9}
    overridden = texts(generation_config="vllm", override_generation_config={"top_k": 3})
    assert overridden.sampling_defaults == {"top_k": 3}
    with pytest.raises(ConfigError, match="top_k"):
        texts(override_generation_config={"top_k": 0.5})


def test_a_draft_must_share_the_tokenizer_if_it_has_one(tiny_llama, model):
    pair = config(model=tiny_llama, speculative_model=model)
    load_texts(pair)
    sentencepiece().hf.save_pretrained(model)
    with pytest.raises(ConfigError, match="another tokenizer"):
        load_texts(pair)
    (model / "tokenizer.json").unlink()
    load_texts(pair)


def test_a_damaged_tokenizer_is_one_clear_error(model):
    (model / "tokenizer.json").write_text('{"version": "1.0", "mod')
    with pytest.raises(CheckpointError, match=r"tokenizer of .* cannot be read"):
        load_texts(config(model=model))
