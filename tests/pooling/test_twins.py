"""Each kind of pooling model against transformers, with no flag that names its kind."""

import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from surefoot import LLM, CheckpointError, ConfigError, InvalidRequest, PoolingParams
from tests import tiny
from tests.pooling.twins import CONTEXT, TEXTS, copy, expected, modules, twin

RAW = PoolingParams(use_activation=False)
QUERY, LONG = "Is the sky blue?", " ".join(TEXTS) * 40


def opened(folder, **options):
    return LLM(folder, **{"device": "cpu", "threads": 1, "max_total_tokens": 512} | options)


def encoded(llm, texts=TEXTS, params=None, **options):
    return [each.outputs.data for each in llm.encode(texts, params, use_tqdm=False, **options)]


def scored(llm, query, documents, **params):
    outputs = llm.score(query, documents, pooling_params=PoolingParams(**params), use_tqdm=False)
    return torch.tensor([each.outputs.score for each in outputs])


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=5e-5, rtol=1e-4)


def unit(vector):
    return vector / vector.norm()


@pytest.mark.parametrize(
    ("architecture", "row"),
    [("BertModel", 0), ("XLMRobertaModel", 0), ("MPNetModel", 0), ("Qwen3Model", -1)],
)
def test_a_bare_model_embeds(architecture, row, caplog):
    folder = twin(architecture)
    states = [expected(folder, text) for text in TEXTS]
    with opened(folder) as llm:
        assert_close(encoded(llm, params=RAW, pooling_task="token_embed"), states)
        vectors = [torch.tensor(each.outputs.embedding) for each in llm.embed(TEXTS)]
        assert_close(vectors, [unit(each[row]) for each in states])
        assert_close(
            encoded(llm, TEXTS[0], PoolingParams(dimensions=8)), [unit(states[0][row, :8])]
        )
        assert_close(scored(llm, TEXTS[0], TEXTS), torch.stack(vectors) @ vectors[0])
        with pytest.raises(InvalidRequest, match="cannot generate"):
            llm.generate("Hello")
        with pytest.raises(InvalidRequest, match="Its tasks are embed and token_embed"):
            llm.classify("Hello")
    assert not [record for record in caplog.records if record.name.startswith("surefoot")]


@pytest.mark.parametrize("family", ["Bert", "XLMRoberta", "MPNet", "Llama"])
def test_a_cross_encoder_scores_pairs_and_cuts_them_as_transformers_does(family):
    folder = twin(f"{family}ForSequenceClassification", num_labels=1)
    with opened(folder) as llm:
        logits = torch.cat([expected(folder, QUERY, text) for text in TEXTS])
        assert_close(scored(llm, QUERY, TEXTS), logits.sigmoid())
        assert_close(scored(llm, [QUERY] * 5, TEXTS, use_activation=False), logits)
        for query, limit in [(QUERY, -1), (TEXTS[3], 20), (TEXTS[3], 21)]:
            length = CONTEXT if limit < 0 else limit
            cut = expected(folder, query, LONG, truncation=True, max_length=length)
            assert_close(scored(llm, query, LONG, truncate_prompt_tokens=limit), cut.sigmoid())
        with pytest.raises(InvalidRequest, match=f"Input 1: .* is {CONTEXT} tokens"):
            scored(llm, QUERY, [QUERY, LONG])
        with pytest.raises(InvalidRequest, match="2 queries for 5 documents"):
            scored(llm, TEXTS[:2], TEXTS)


@pytest.mark.parametrize(
    ("architecture", "problem", "finish"),
    [
        ("BertForSequenceClassification", None, lambda x: x.softmax(-1)),
        ("BertForSequenceClassification", "multi_label_classification", torch.sigmoid),
        ("Qwen2ForSequenceClassification", "regression", lambda x: x),
        ("BertForTokenClassification", None, lambda x: x.softmax(-1)),
    ],
)
def test_a_classifier_applies_the_activation_of_its_problem(architecture, problem, finish):
    folder = twin(architecture, num_labels=3, problem_type=problem)
    with opened(folder) as llm:
        assert_close(encoded(llm), [finish(expected(folder, text)) for text in TEXTS])
        with pytest.raises(InvalidRequest, match="3 labels"):
            scored(llm, QUERY, TEXTS)


def test_a_process_reward_model_scores_each_step(tmp_path):
    source, step = twin("Qwen3Model"), tiny.tokenizer().convert_tokens_to_ids(".")
    names = {"architectures": ["Qwen3ForProcessRewardModel"]}
    folder = copy(source, tmp_path / "reward", **names)
    head = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
    weights = load_file(source / "model.safetensors") | head.state_dict(prefix="score.")
    save_file(weights, folder / "model.safetensors")

    with opened(folder, pooler_config={"step_tag_id": step}, max_num_batched_tokens=7) as llm:
        (output,) = llm.reward(TEXTS[3] + ".")
    steps = torch.tensor(output.prompt_token_ids) == step
    assert steps.sum() == 2
    assert_close(output.outputs.data, head(expected(source, TEXTS[3] + "."))[steps].softmax(-1))


@pytest.mark.parametrize(
    ("settings", "pool"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, lambda x: x.mean(0)),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda x: x.sum(0) / math.sqrt(len(x))),
        ({"pooling_mode": "max"}, lambda x: x.amax(0)),
        ({"pooling_mode_lasttoken": True}, lambda x: x[-1]),
        ({"pooling_mode": "mean", "include_prompt": False}, lambda x: x[4:].mean(0)),
    ],
)
def test_the_modules_of_sentence_transformers(tmp_path, settings, pool):
    source, dense = twin("BertModel"), torch.nn.Linear(64, 10)
    prompts = {"prompts": {"query": "The sky", "none": ""}, "default_prompt_name": "query"}
    files = {
        "modules.json": modules("Pooling", "Dense"),
        "1_Pooling/config.json": settings,
        "2_Dense/config.json": {"out_features": 10, "activation_function": "torch.nn.Tanh"},
        "sentence_bert_config.json": {"max_seq_length": 24},
        "config_sentence_transformers.json": prompts,
    }
    folder = copy(source, tmp_path / "model", files)
    save_file(dense.state_dict(prefix="linear."), folder / "2_Dense/model.safetensors")
    assert len(tiny.tokenizer().encode("The sky")) == 3

    with opened(folder) as llm:
        ours = encoded(llm, [" is blue", f" {LONG}"], truncate_prompt_tokens=-1)
        (plain,) = llm.encode("a", PoolingParams(prompt_name="none"))
        with pytest.raises(InvalidRequest, match="prompts: query, none"):
            llm.encode("a", PoolingParams(prompt_name="passage"))
    texts = "The sky is blue", f"The sky {LONG}"
    states = [expected(source, text, truncation=True, max_length=24) for text in texts]
    assert_close(ours, [dense(pool(each)).tanh() for each in states])
    assert len(plain.prompt_token_ids) == 3


def test_a_generator_embeds_when_its_modules_or_the_options_say_so(tmp_path):
    source = twin("Qwen3ForCausalLM")
    files = {"modules.json": modules("Pooling", "Normalize")}
    files["1_Pooling/config.json"] = {"pooling_mode_lasttoken": True}
    with opened(copy(source, tmp_path / "model", files)) as llm:
        vectors = encoded(llm)
    ids = torch.tensor([tiny.tokenizer().encode(TEXTS[1])])
    assert_close(vectors[1], unit(tiny.in_transformers(source).model(ids)[0][0, -1]))

    for options in ({"runner": "pooling"}, {"convert": "embed"}, {"task": "embed"}):
        with opened(source, **options) as llm:
            assert all(map(torch.equal, encoded(llm), vectors))
    with opened(source, speculation=False) as llm, pytest.raises(InvalidRequest, match="--runner"):
        llm.embed("Hello")


@pytest.mark.parametrize("tied", [False, True])
def test_a_generator_reranks_by_the_logits_of_two_tokens(tmp_path, tied):
    source, tokens = twin("Qwen3ForCausalLM", tie_word_embeddings=tied), ["n", "y"]
    no, yes = tiny.tokenizer().convert_tokens_to_ids(tokens)
    if tied:  # As vLLM's users start Qwen3-Reranker. Its prompt is then built in.
        overrides = {"architectures": ["Qwen3ForSequenceClassification"]}
        overrides |= {"classifier_from_token": tokens, "is_original_qwen3_reranker": True}
        folder, options = source, {"hf_overrides": overrides, "max_model_len": 400}
        end = "\n<Document>: {}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    else:
        files = {"modules.json": modules("LogitScore")}
        files["1_LogitScore/config.json"] = {"true_token_id": yes, "false_token_id": no}
        template = "{% for m in messages %}{{ m.content }}{{ '?' if m.role == 'query' else '!' }}"
        options = {"chat_template": template + "{% endfor %}", "max_model_len": 400}
        folder, end = copy(source, tmp_path / "model", files), "?{}!"

    with opened(folder, **options) as llm:
        whole, cut = llm.score(QUERY, [TEXTS[0], LONG], truncate_prompt_tokens=-1)
        (capped,) = llm.score(QUERY, TEXTS[0], pooling_params=PoolingParams(max_tokens_per_doc=3))
        raw = scored(llm, QUERY, TEXTS[0], use_activation=False)
        prompt = tiny.tokenizer().decode(whole.prompt_token_ids)
        if tied:
            assert scored(llm, prompt[:60], prompt[60:], use_activation=False) == raw
    assert prompt.endswith(QUERY + end.format(TEXTS[0]))
    assert tiny.tokenizer().decode(capped.prompt_token_ids).endswith(end.format("The sky"))
    assert 395 < len(cut.prompt_token_ids) <= 400
    assert tiny.tokenizer().decode(cut.prompt_token_ids).endswith(end.partition("{}")[2])
    logits = expected(source, prompt)[-1]
    assert_close(raw[0], logits[yes] - logits[no])
    assert whole.outputs.score == pytest.approx(logits[[no, yes]].softmax(0)[1].item(), abs=1e-5)


def test_a_text_whose_states_overflow_fails_alone(tmp_path):
    folder = copy(twin("BertModel"), tmp_path / "model")
    weights = load_file(twin("BertModel") / "model.safetensors")
    weights["embeddings.word_embeddings.weight"][tiny.tokenizer().encode("Z")] = 3e38
    save_file(weights, folder / "model.safetensors")
    with opened(folder, pooler_config={"pooling_type": "MEAN"}) as llm:
        good, bad = llm.embed([TEXTS[0], "Z"])
    assert good.error is None and "not finite" in bad.error
    assert_close(torch.tensor(good.outputs.embedding), unit(expected(folder, TEXTS[0]).mean(0)))


def test_an_old_checkpoint_with_only_a_vocabulary_and_tensorflows_names(tmp_path):
    source, folder = twin("BertModel"), tmp_path / "model"
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ngoat\n##s\n")
    weights = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): each
        for name, each in load_file(source / "model.safetensors").items()
    }
    torch.save(weights, folder / "pytorch_model.bin")
    with opened(folder) as old, opened(source) as new:
        assert torch.equal(encoded(old, "Goats")[0], encoded(new, [2, 5, 6, 3])[0])


def test_a_model_that_is_partly_cached_is_not_pooled_by_a_guess(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--goat--bert", "0" * 40
    shutil.copytree(twin("BertModel"), repository / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    where = {"download_dir": str(tmp_path), "revision": commit}
    with pytest.raises(CheckpointError, match="--pooling-type"):
        opened("goat/bert", **where)
    with opened("goat/bert", pooling_type="mean", **where) as llm:
        assert_close(encoded(llm, "a"), [unit(expected(twin("BertModel"), "a").mean(0))])


POOLED = {"modules.json": modules("Pooling")}


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"modules.json": modules("Pooling", "LSTM")}, {}, "Transformer Pooling LSTM"),
        ({"modules.json": [{"type": "Transformer", "path": "../x"}]}, {}, "not a list of modules"),
        (POOLED, {}, "lacks 1_Pooling/config.json"),
        (POOLED | {"1_Pooling/config.json": {"pooling_mode": ["cls", "max"]}}, {}, r"cls\+max"),
        ({}, {"hf_overrides": {"model_type": "llama", "auto_map": {"AutoModel": "x"}}}, "own"),
        ({}, {"runner": "generate"}, "cannot generate"),
        ({}, {"convert": "classify"}, "no classifier"),
        ({}, {"max_model_len": CONTEXT + 1}, f"only {CONTEXT} positions"),
        ({}, {"speculative_model": "unread"}, "draws no tokens"),
        ({}, {"hf_overrides": {"position_embedding_type": "rotary"}}, "position_embedding_type"),
        ({}, {"hf_overrides": {"model_type": "llama", "is_causal": False}}, "both ways"),
    ],
)
def test_what_cannot_be_served_is_refused_at_start(tmp_path, files, options, message):
    with pytest.raises((CheckpointError, ConfigError), match=message):
        opened(copy(twin("BertModel"), tmp_path / "model", files), **options)
