"""Gemma 4's assistant: its logits against transformers', its flags, and what is refused."""

import json
from contextlib import closing

import pytest

from surefoot import LLM, SamplingParams
from surefoot.core.draws import Sampling
from surefoot.core.errors import CheckpointError, ConfigError
from tests import tiny
from tests.engine.fake import submit
from tests.frontend.helpers import totals
from tests.models.heads import assistant_twin
from tests.models.heads.support import serve, start, worst_error
from tests.models.heads.test_loading import edited

# At position 55 the window of 24 has just left the first page.
REQUESTS = [
    submit(0, [50], 8),
    submit(1, range(40, 94), 14, sampling=Sampling(temperature=1.0)),
]


def assert_right_logits(family, *rounds, **settings):
    target = tiny.shared(family)
    twin = assistant_twin.shared(target)
    served = serve(target, twin.folder, *rounds, REQUESTS, **settings)
    assert served.counts["accepted"] > 0
    assert worst_error(served.logits, twin.draft) < 1e-3
    return served


@pytest.mark.parametrize("family", ["gemma4", "gemma4_e"])
@pytest.mark.parametrize("engine", [{}, {"enforce_eager": True}, {"device": "reference"}], ids=str)
def test_its_logits_are_those_of_transformers(family, engine):
    assert_right_logits(family, **engine)


def test_after_a_cache_hit_and_with_one_pool_for_all_layers():
    earlier = [submit(9, range(40, 90), 3)]
    for ratio in (0.5, 1.0):
        served = assert_right_logits("gemma4", earlier, swa_full_tokens_ratio=ratio)
        assert served.counts["cache_hits"] >= 50


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        pytest.param("gemma4_e", 2, marks=pytest.mark.slow),
        pytest.param("gemma4", 3, marks=pytest.mark.thorough),
    ],
)
def test_it_is_sharded_with_the_kv_that_it_reads(family, ranks, caplog):
    assert_right_logits(family, tensor_parallel_size=ranks)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("method", [None, "mtp", "NEXTN", "EAGLE", "FROZEN_KV_MTP"])
def test_under_the_names_of_vllm_and_sglang(method):
    target = tiny.shared("gemma4_e")
    config = {"model": str(assistant_twin.shared(target).folder), "num_speculative_tokens": 2}
    config |= {"method": method} if method else {}
    with LLM(target, speculative_config=config, speculative_policy="fixed", lookup=False) as llm:
        llm.generate("The sky", SamplingParams(max_tokens=4, ignore_eos=True), use_tqdm=False)
        assert totals(llm).spec_decode_num_draft_tokens > 0


def with_text_config(folder, tmp_path, **changes):
    text = json.loads((folder / "config.json").read_text())["text_config"]
    return edited(folder, tmp_path, text_config=text | changes)


def test_the_unified_kind_and_random_weights(tmp_path):
    target = tiny.shared("gemma4_e")
    names = {"architectures": ["Gemma4UnifiedAssistantForCausalLM"]}
    names |= {"model_type": "gemma4_unified_assistant"}
    head = edited(assistant_twin.shared(target).folder, tmp_path, **names)
    for load_format in ("auto", "dummy"):
        assert serve(target, head, REQUESTS[:1], load_format=load_format).logits


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma3", {}, "reads the KV of a Gemma 4"),
        ("gemma4_e", {}, "layer 2 expects 1 KV heads of 32, without a window"),
        ("gemma4", {"sliding_window": 32}, "layer 0 expects 2 KV heads of 16, with a window of 32"),
        ("gemma4", {"vocab_size": 800}, "vocabulary size of 800, not 400"),
        ("gemma4", {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 400}, "be 0"),
    ],
)
def test_one_that_does_not_fit_is_refused(family, changes, cause, tmp_path):
    head = with_text_config(
        assistant_twin.shared(tiny.shared("gemma4")).folder, tmp_path, **changes
    )
    with pytest.raises((ConfigError, CheckpointError), match=cause):
        start(tiny.shared(family), head)


def test_it_takes_no_kv_of_its_own():
    target = tiny.shared("gemma4")
    heads = None, assistant_twin.shared(target).folder
    sizes = []
    for head in heads:
        with closing(start(target, head)) as engine:
            sizes.append(engine.info.memory["KV cache"])
    assert sizes[1] - sizes[0] == 1024 * 64 * 4  # The target's final state for each token.


def test_mtp_without_an_assistant_says_what_is_missing():
    with pytest.raises(ConfigError, match=r"the assistant: name that with --speculative-model"):
        start(tiny.shared("gemma4"), None, mtp=True)
