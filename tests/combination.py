"""Every feature with every other gives the bits of the same request served alone and plainly.

Engine settings are drawn so that every pair of them occurs, and so are the requests' features.
Each engine serves all the requests at once, or one `half` of them, 0 or 1. A half has each value of
each request feature, so it still pairs them all with the engine's settings.

A case is a dict of some of `ENGINE_FEATURES`, and of any other engine settings. `base` holds the
settings that the bits depend on, such as the device or the number of ranks: the plain engine gets
those too.
"""

import functools
from itertools import combinations, product
from random import Random

from surefoot import LLM, SamplingParams
from tests import tiny, tiny_adapters, tiny_heads, tiny_vision
from tests.checkpoints import gguf_writer, packers
from tests.frontend.helpers import totals
from tests.servers import wait_until

CONTEXT = 128
MODELS = [*tiny.FAMILIES, *tiny.FORMATS, "bfloat16", "float16", "int8", "int4"]
MODELS += ["qwen3_5 in bfloat16", "qwen3_5 in int4"]  # Otherwise a format is tried on a Llama.
MODELS += ["gemma3 in int8 KV", "deepseek_v3 in fp8 KV", "gemma3 in transformers"]
MODELS += ["llama in GGUF"]
# Each of their requests has an image. They are tried in tests/models/encoders/.
WITH_IMAGES = [f"{family} with images" for family in tiny_vision.FAMILIES]
# The usual twin shares the KV of its first layer, so it cannot be cut into stages.
DEEP_GEMMA = "gemma4_e of 6 layers"

ENGINE_FEATURES = {
    "model": MODELS,
    "drafter": ["none", "draft", "self", "mtp", *tiny_heads.KINDS, "dflash2"],
    "lookup": ["none", "own", "shared"],
    "tree": ["adaptive", "chain", "64 nodes"],
    "max_total_tokens": [5 * 32, 4096],
    "max_mamba_cache_size": [3, None],
    "max_num_batched_tokens": [7, 33, 1024],
    "max_num_seqs": [1, 128],
    "enable_prefix_caching": [False, True],
    "enforce_eager": [False, True],
    "threads": [1, 2],
    "steps_in_flight": [1, 2],
    "enable_lora": [False, True],  # Some of the requests then run again, with adapters.
}
TREES = {
    "adaptive": {},
    "chain": {"num_speculative_tokens": 5, "speculative_eagle_topk": 1},
    "64 nodes": {
        "num_speculative_tokens": 5,
        "speculative_eagle_topk": 8,
        "speculative_num_draft_tokens": 64,
    },
}
PLAIN = {
    "speculation": False,
    "enable_prefix_caching": False,
    "enforce_eager": True,
    "max_num_seqs": 1,
    "threads": 1,
    "steps_in_flight": 1,
}

REQUEST_FEATURES = {
    "prompt": [28, 64, 65, CONTEXT - 12],  # Its length.
    "constraint": ["none", "schema", "regex", "tool"],
    "ending": ["length", "stop string", "stop token", "min_tokens"],
    "sampling": ["greedy", "seeded", "truncated"],
    "samples": ["one", "n", "best_of"],
    "penalties": [False, True],
    "bias": [False, True],
    "echo": [False, True],
}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}, "sunny": {"type": "boolean"}},
    "required": ["city", "sunny"],
    "additionalProperties": False,
}


def pairs(case):
    return set(combinations(case.items(), 2))


def pairwise(features):
    """Cases in which each value of each feature meets each value of each other."""
    random = Random(0)
    missing = dict.fromkeys(
        ((a, x), (b, y))
        for a, b in combinations(features, 2)
        for x, y in product(features[a], features[b])
    )
    cases = []
    while missing:
        given = dict(next(iter(missing)))
        tries = [{f: random.choice(v) for f, v in features.items()} | given for _ in range(60)]
        cases.append(max(tries, key=lambda case: sum(pair in missing for pair in pairs(case))))
        for pair in pairs(cases[-1]):
            missing.pop(pair, None)
    return cases


@functools.cache
def request_cases(half):
    """By their seeds."""
    cases, random = dict(enumerate(pairwise(REQUEST_FEATURES))), Random(0)
    values = sum(map(len, REQUEST_FEATURES.values()))
    while half is not None:
        seeds = random.sample(list(cases), len(cases))
        halves = [{seed: cases[seed] for seed in sorted(seeds[i::2])} for i in range(2)]
        if all(len({v for case in h.values() for v in case.items()}) == values for h in halves):
            return halves[half]
    return cases


@functools.cache
def checkpoints(model, mtp=False):
    """The target's folder, that of its float source, and the settings that the bits depend on."""
    settings = {"device": "cpu", "max_model_len": CONTEXT}
    if model in WITH_IMAGES:
        source = tiny_vision.shared(model.split()[0])
        return tiny_heads.with_mtp(source) if mtp else source, source, settings
    if model == DEEP_GEMMA:
        layers = {
            "num_hidden_layers": 6,
            "layer_types": 3 * ["sliding_attention", "full_attention"],
        }
        source = tiny.build(tiny.scratch_folder() / "tiny-deep", "gemma4_e", **layers)
        return source, source, settings
    family, _, format = (model, "", "") if model in tiny.FAMILIES else model.rpartition(" in ")
    if format == "GGUF":
        return *gguf_writer.shared(family), settings
    source = (tiny.shared_wide if format in tiny.FORMATS else tiny.shared)(family or "llama")
    target = tiny_heads.with_mtp(source) if mtp else source
    if format in tiny.FORMATS:
        folder = tiny.scratch_folder() / f"{target.name}-{format}"
        target = packers.quantize_checkpoint(target, folder, *packers.FORMATS[format])
    elif format.endswith(" KV"):
        settings["kv_cache_dtype"] = format.removesuffix(" KV")
    elif format == "transformers":
        settings["model_impl"] = format
    elif format:
        settings["quantization" if format.startswith("int") else "dtype"] = format
    return target, source, settings


def drafter(kind, source):
    if kind in ("none", "self", "mtp"):
        return None
    if kind == "assistant":
        from tests.models.heads import assistant_twin

        return str(assistant_twin.shared(source).folder)
    return str(tiny.shared_draft(source) if kind == "draft" else tiny_heads.shared(kind, source))


def speculates(case):
    return (case["drafter"], case["lookup"]) != ("none", "none")


def engine_settings(case, **base):
    lacks_mtp = case["model"] in (*tiny.WITHOUT_MTP, DEEP_GEMMA)
    lacks_mtp |= case["model"].endswith("transformers")
    lacks_mtp |= case["model"] in WITH_IMAGES and not case["model"].startswith("qwen3_5")
    lacks_mtp |= case["model"].endswith("GGUF")  # Its blocks are drawn anew with a head.
    if lacks_mtp and case["drafter"] == "mtp":
        case = case | {"drafter": "assistant" if "gemma4" in case["model"] else "draft"}
    target, source, settings = checkpoints(case["model"], mtp=case["drafter"] == "mtp")
    return {
        **settings,
        **base,
        **TREES[case["tree"]],
        **{name: case[name] for name in case.keys() - {"drafter", "tree"}},
        "model": str(target),
        "speculation": speculates(case),
        "lookup": case["lookup"] != "none",
        "shared_lookup": case["lookup"] == "shared",
        "speculative_model": drafter(case["drafter"], source),
        "self_draft": case["drafter"] == "self",
        "speculative_policy": "adaptive" if case["tree"] == "adaptive" else "fixed",
    }


def constraint(kind):
    if kind == "none":
        return {}
    from surefoot.frontend.parsers import ReplyFormat, Tool
    from surefoot.frontend.structured import StructuredOutputsParams

    if kind == "tool":
        replies = ReplyFormat(tiny.tokenizer(), tiny.CHAT_TEMPLATE)
        plan = replies.plan("", [Tool("get_weather", SCHEMA)], "required")
        return {"structured_outputs": plan.constraint, "keep_token_ids": plan.keep_token_ids}
    spec = {"schema": {"json": SCHEMA}, "regex": {"regex": "(the [a-z]{2,6}, ){2,9}end"}}[kind]
    return {"structured_outputs": StructuredOutputsParams(**spec)}


def with_image(prompt, family, seed, llm):
    """As long as `prompt`, with one of three images, in one of two places. It may be left out."""
    ids, place = prompt["prompt_token_ids"], (2, 21)[seed % 2]
    media = {"multi_modal_data": {"image": tiny_vision.picture(seed % 3, 32, 24)}}
    nothing = SamplingParams(max_tokens=0)
    (alone,) = llm.generate(media | {"prompt": tiny_vision.placeholder(family)}, nothing, False)
    if (rest := len(ids) - place - len(alone.prompt_token_ids)) < 0:
        return prompt
    return media | {"prompt_token_ids": ids[:place] + alone.prompt_token_ids + ids[place:][:rest]}


def request(case, seed, llm, model=""):
    """Its stops are taken from the middle of what it would say without them, so that they occur."""
    prompt = {"prompt_token_ids": tiny.tokenizer().encode(tiny.CORPUS)[: case["prompt"]]}
    if model in WITH_IMAGES:
        prompt = with_image(prompt, model.split()[0], seed, llm)
    fields = {
        "seed": seed,
        "logprobs": 2,
        "prompt_logprobs": 1 if case["echo"] else None,
        "max_tokens": 40 if case["prompt"] + 40 <= CONTEXT else None,
        **constraint(case["constraint"]),
    }
    if case["sampling"] == "truncated":
        fields |= {"temperature": 1.2, "top_k": 20, "top_p": 0.9, "min_p": 0.02}
    else:
        # Several greedy samples would all be the same, so those requests are nearly greedy.
        cold = 0.0 if case["samples"] == "one" else 0.01
        fields["temperature"] = cold if case["sampling"] == "greedy" else 0.8
    if case["penalties"]:
        fields |= {"repetition_penalty": 1.2, "frequency_penalty": -0.4, "presence_penalty": 0.3}
    if case["bias"]:
        fields |= {"logit_bias": {70: 4.0, 71: -100.0, 300: 3.0}, "bad_words": ["goat"]}

    if case["ending"].startswith("stop"):
        (said,) = llm.generate(prompt, SamplingParams(**fields), use_tqdm=False)[0].outputs
        if case["ending"] == "stop string":
            fields["stop"] = said.text[len(said.text) // 2 :][:3]
        else:
            fields["stop_token_ids"] = [said.token_ids[len(said.token_ids) // 2]]
    elif case["ending"] == "min_tokens":
        bias = fields.get("logit_bias", {}) | {tiny.EOS_ID: 50.0}
        fields |= {"min_tokens": 10, "logit_bias": bias}
    fields |= {"one": {}, "n": {"n": 2}, "best_of": {"best_of": 2}}[case["samples"]]
    return prompt, SamplingParams(**fields)


def bits(output):
    assert output.error is None
    return output.prompt_logprobs, [
        (o.token_ids, o.text, o.logprobs, o.cumulative_logprob, o.finish_reason, o.stop_reason)
        for o in output.outputs
    ]


@functools.cache
def served_alone(model, half, **base):
    """The prompts, their parameters, and the outputs of the plainest engine."""
    target, _, settings = checkpoints(model)
    with LLM(target, **settings | PLAIN | base) as llm:
        requests = [request(case, seed, llm, model) for seed, case in request_cases(half).items()]
        prompts, params = map(list, zip(*requests, strict=True))
        outputs = llm.generate(prompts, params, use_tqdm=False)
    samples = [sample for output in outputs for sample in output.outputs]
    assert {type(sample.stop_reason) for sample in samples} == {str, int, type(None)}
    assert any(o.finish_reason == "length" for o in samples)
    return prompts, params, outputs


@functools.cache
def adapted_alone(model, half, **base):
    """Like `served_alone`, for some of its requests with an adapter each. Also gives those."""
    target, source, settings = checkpoints(model)
    prompts, params, plain = (each[:4] for each in served_alone(model, half, **base))
    adapters = [*tiny_adapters.shared(source)] * 2
    with LLM(target, **settings | PLAIN | base, enable_lora=True) as llm:
        outputs = llm.generate(prompts, params, use_tqdm=False, lora_request=adapters)
    assert all(bits(ours) != bits(theirs) for ours, theirs in zip(outputs, plain, strict=True))
    return prompts, params, outputs, adapters


def case_id(case):
    return "-".join(str(value) for value in case.values())


def check(case, caplog, reload=False, half=None, **base):
    """With `reload`, the engine first serves from random weights, is updated, and sleeps."""
    prompts, params, alone = served_alone(case["model"], half, **base)
    adapters = [None] * len(prompts)
    if case.get("enable_lora"):  # First, so that they run among the others.
        adapted = adapted_alone(case["model"], half, **base)
        both = zip(adapted, (prompts, params, alone, adapters), strict=True)
        prompts, params, alone, adapters = (first + rest for first, rest in both)
    settings = engine_settings(case, **base)
    with LLM(**settings, load_format="dummy" if reload else "auto") as llm:
        if reload:
            llm.generate(prompts, SamplingParams(max_tokens=2), False, lora_request=adapters)
            llm.update_weights_from_disk(settings["model"])
            llm.sleep()
            llm.wake_up()
        outputs = llm.generate(prompts, params, use_tqdm=False, lora_request=adapters)
        if case.get("max_mamba_cache_size") and case["model"].split()[0] in tiny.HYBRIDS:
            # Running sequences may have taken every state, and left none for a snapshot.
            i = next(
                i
                for i, each in enumerate(params)
                if each.prompt_logprobs is None and not adapters[i]
            )
            outputs += [llm.generate(prompts[i], params[i], use_tqdm=False)[0] for _ in range(2)]
            params, alone = params + [params[i]] * 2, alone + [alone[i]] * 2
        # A replica hears of a stop string only after the front has answered.
        wait_until(lambda: not totals(llm).kv_cache_usage_perc, "every page is given back")
        stats = totals(llm)

    for output, plain, own_params in zip(outputs, alone, params, strict=True):
        assert bits(output) == bits(plain), own_params
    assert not [record for record in caplog.records if record.name.startswith("surefoot.spec")]
    caching = case.get("enable_prefix_caching", True)
    assert (stats.prefix_cache_hits > 0) == caching
    assert any(output.num_cached_tokens % 32 for output in outputs) == caching, "part of a page"
    if not speculates(case):
        assert stats.spec_decode_num_draft_tokens == 0
    elif case["tree"] != "adaptive":
        # Grammars force some drafts, whatever the proposer.
        free = [o for o, p in zip(outputs, params, strict=True) if not p.structured_outputs]
        assert sum(sample.num_accepted for output in free for sample in output.outputs) > 0


def check_preemption(case, caplog, **base):
    """Large trees in a pool that is too small, and then scoring, give the same logprobs."""
    prompts, params, alone = served_alone(case["model"], 0, **base)
    # With fewer pages for the windows, only one sequence at a time would be admitted.
    case = case | {"tree": "64 nodes", "max_total_tokens": 4 * 32, "swa_full_tokens_ratio": 0.75}
    # Short prompts are admitted together, and then outgrow the pool.
    short = [i for i, prompt in enumerate(prompts) if len(prompt["prompt_token_ids"]) < 32]
    growing = SamplingParams(seed=0, n=3, max_tokens=70, ignore_eos=True, logprobs=0)
    with LLM(**engine_settings(case, **base)) as llm:
        grown, *outputs = llm.generate(
            [prompts[short[0]], *(prompts[i] for i in short)],
            [growing, *(params[i] for i in short)],
            use_tqdm=False,
        )
        assert totals(llm).num_preemptions > 0
        assert totals(llm).spec_decode_num_accepted_tokens > 0
        assert [bits(output) for output in outputs] == [bits(alone[i]) for i in short]

        for sample in grown.outputs:
            ids = grown.prompt_token_ids + sample.token_ids
            whole = prompts[short[0]] | {"prompt_token_ids": ids}
            scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
            (scored,) = llm.generate([whole], scoring, use_tqdm=False)
            assert scored.prompt_logprobs[len(grown.prompt_token_ids) :] == sample.logprobs
    assert not [record for record in caplog.records if record.name.startswith("surefoot.spec")]
