"""A text's result has the same bits under every feature as alone in the plainest engine."""

import copy
import functools

import pytest
import torch

from surefoot import LLM, LoRARequest, PoolingParams
from tests import tiny, tiny_adapters, tiny_vision
from tests.combination import ENGINE_FEATURES, PLAIN, case_id, pairwise
from tests.frontend.helpers import totals
from tests.pooling.twins import CONTEXT, TEXTS, expected, loaded, twin

MEAN, MAX = ({"pooler_config": {"pooling_type": name}} for name in ("MEAN", "MAX"))
MODELS = {
    "bert": lambda: (twin("BertForSequenceClassification", num_labels=1), {}),
    "mpnet": lambda: (twin("MPNetModel"), MEAN),
    "mpnet in int8": lambda: (twin("MPNetModel"), MEAN | {"quantization": "int8"}),
    "roberta in bfloat16": lambda: (twin("XLMRobertaModel"), {"dtype": "bfloat16"}),
    "qwen3 in int4": lambda: (twin("Qwen3Model"), {"quantization": "int4"}),
    "qwen3 mean": lambda: (twin("Qwen3Model"), MEAN | {"kv_cache_dtype": "int8"}),
    "gemma4_e": lambda: (tiny.shared("gemma4_e"), MAX | {"convert": "embed"}),
    "qwen3_5": lambda: (tiny.shared("qwen3_5"), {"convert": "embed"}),
    "transformers": lambda: (
        tiny.shared("gemma3"),
        {"task": "embed", "model_impl": "transformers"},
    ),
}
SHARED = ("max_total_tokens", "max_num_batched_tokens", "max_num_seqs", "enable_prefix_caching")
SHARED += ("enforce_eager", "threads", "steps_in_flight")
FEATURES = {"model": list(MODELS)} | {name: ENGINE_FEATURES[name] for name in SHARED}
CROWDED = {"max_total_tokens": 5 * 32, "max_num_batched_tokens": 33, "steps_in_flight": 2}


def results(llm, texts):
    kind = "classify" if "Classification" in llm._info.config.model else "embed"
    outputs = [
        output.outputs.data
        for task in (kind, f"token_{kind}")
        for output in llm.encode(texts, PoolingParams(task=task), use_tqdm=False)
    ]
    scores = llm.score("The sky?", texts, use_tqdm=False)
    return [*outputs, *(torch.tensor(each.outputs.score) for each in scores)]


def opened(model, **settings):
    folder, own = MODELS[model]()
    return LLM(folder, **{"device": "cpu", "max_model_len": CONTEXT} | own | settings)


@functools.cache
def alone(model, texts=tuple(TEXTS), **base):
    with opened(model, **PLAIN | base) as llm:
        return results(llm, texts)


def check(model, base=(), texts=tuple(TEXTS), **case):
    with opened(model, **case | dict(base)) as llm:
        for _ in range(2):
            ours = results(llm, texts)
            assert all(map(torch.equal, ours, alone(model, texts, **dict(base))))
        stats = totals(llm)
    assert all(each.isfinite().all() for each in ours)
    assert stats.kv_cache_usage_perc == 0
    # The cache holds no states, so only a decoder that pools its last row can use it.
    caches = model in ("qwen3 in int4", "qwen3_5", "transformers")
    if model != "qwen3_5" or case.get("max_total_tokens") == 4096:
        assert (stats.prefix_cache_hits > 0) == (caches and case.get("enable_prefix_caching", True))
    return ours


@pytest.mark.parametrize("model", ["bert", "mpnet in int8", "qwen3 in int4", "qwen3 mean"])
def test_many_features_at_once(model):
    check(model, **CROWDED)


@pytest.mark.slow
@pytest.mark.parametrize("case", pairwise(FEATURES), ids=case_id)
def test_features_combine(case):
    check(**case)


@pytest.mark.thorough
@pytest.mark.parametrize("model", ["bert", "mpnet in int8", "qwen3 mean", "qwen3_5"])
@pytest.mark.parametrize("size", ["pipeline_parallel_size", "data_parallel_size"])
def test_two_stages_or_replicas_give_the_bits_of_one(model, size):
    check(model, **CROWDED, **{size: 2})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "base"),
    [
        ("mpnet", {"device": "reference"}),
        ("bert", {"device": "cuda"}),
        ("mpnet", {"tensor_parallel_size": 2}),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [
                ("mpnet", {"device": "cuda"}),
                ("qwen3 mean", {"device": "cuda"}),
                ("bert", {"tensor_parallel_size": 3}),
                ("qwen3 in int4", {"tensor_parallel_size": 2}),
            ]
        ),
    ],
)
def test_other_backends_and_ranks(model, base):
    if base.get("device") == "cuda":
        import tests.backends.cuda.support  # noqa: F401  It fixes the interpreter's order of sums.
    texts = TEXTS[0], TEXTS[2], TEXTS[4]
    with opened(model, **CROWDED | base | {"max_num_batched_tokens": 16}) as llm:
        together = results(llm, texts)
        assert all(map(torch.equal, together[1::3], results(llm, texts[1:2])))
    tolerance = 0 if "device" not in base else 0.05 if model.startswith("qwen3") else 1e-4
    torch.testing.assert_close(together, alone(model, texts), atol=tolerance, rtol=0)


def vectors(llm, prompts, **options):
    raw = PoolingParams(use_activation=False)
    return [each.outputs.data for each in llm.encode(prompts, raw, use_tqdm=False, **options)]


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "row"), [("BertModel", 0), ("Qwen3Model", -1)])
def test_adapters_share_a_batch_and_match_peft(tmp_path, architecture, row):
    from peft import LoraConfig, get_peft_model

    folder = twin(architecture)
    model, tokenizer = loaded(folder)
    config = LoraConfig(**tiny_adapters.ALL_LINEAR, init_lora_weights=False)
    adapted = get_peft_model(copy.deepcopy(model), config).eval()
    adapted.save_pretrained(tmp_path)
    adapter = LoRARequest("adapter", 1, str(tmp_path))

    with LLM(folder, device="cpu", enable_lora=True, **CROWDED) as llm:
        mixed = vectors(llm, TEXTS * 2, lora_request=[adapter] * 5 + [None] * 5)
        assert torch.equal(mixed[1], vectors(llm, TEXTS[1], lora_request=adapter)[0])
    theirs = [adapted(**tokenizer(text, return_tensors="pt"))[0][0, row] for text in TEXTS]
    theirs += [expected(folder, text)[row] for text in TEXTS]
    torch.testing.assert_close(mixed, theirs, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_sleep_and_new_weights():
    first, second = twin("BertModel"), twin("BertModel", hidden_act="gelu_new", layer_norm_eps=0.1)
    with LLM(first, device="cpu", **CROWDED) as llm:
        before = vectors(llm, TEXTS)
        llm.sleep(level=2)
        llm.wake_up()
        assert all(map(torch.equal, vectors(llm, TEXTS), before))
        llm.update_weights_from_disk(str(second))
        after = vectors(llm, TEXTS)
    torch.testing.assert_close(after, [expected(second, t)[0] for t in TEXTS], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_decoder_embeds_images():
    text = f"The sky {tiny_vision.placeholder('qwen3_vl')} is"
    pictures = map(tiny_vision.picture, (1, 2, 1))
    prompts = [{"prompt": text, "multi_modal_data": {"image": each}} for each in pictures]
    results = []
    for settings in (PLAIN, {"max_num_batched_tokens": 7}):
        with LLM(tiny_vision.shared("qwen3_vl"), device="cpu", convert="embed", **settings) as llm:
            results.append(torch.stack(vectors(llm, prompts)))
    plain, chunked = results
    assert torch.equal(plain, chunked)
    assert torch.equal(plain[0], plain[2]) and not torch.equal(plain[0], plain[1])
