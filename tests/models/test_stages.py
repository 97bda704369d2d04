"""A model's stages, one after another in this process, and the choice of where to cut."""

import pytest
import torch

from surefoot.backends import open_backend
from surefoot.checkpoints import open_target
from surefoot.core.batch import Span
from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError
from surefoot.models import load_model, outline
from surefoot.models.caches import Caches
from surefoot.models.model import FINAL
from surefoot.models.partition import Outline, partition
from surefoot.models.stage import ALL_LAYERS
from surefoot.workers.loading import plan_stages
from tests import combination, tiny
from tests.combination import DEEP_GEMMA

BATCH = [Span([0], 0, range(5, 25), saves=[(20, 0)]), Span([1], 0, [7, 8], saves=[(2, 1)])]
QUICK = ["llama", "gpt2", "nemotron_h", DEEP_GEMMA]


def config_of(model, **settings):
    target, _, own = combination.checkpoints(model)
    return EngineConfig(model=str(target), threads=1, **own | settings)


def through(stages, config, taps):
    """The final states and those at the taps, the logits, and the stages' models."""
    checkpoint, models, states = open_target(config), [], None
    for stage in stages:
        ops = open_backend(config, "float32" if config.dtype == "auto" else config.dtype)
        options = {"quantization": config.quantization, "stage": stage}
        models.append(model := load_model(checkpoint, ops, max_model_len=64, **options))
        model.open_inbox(taps, 32)
        if states is not None:
            model.inbox.fill(states)
        caches = Caches(ops, model.keeps, pages=2, states=2).layers
        states = model.compile(caches, 32, False, taps if stage.is_last else ())(BATCH)
    return states, model.logits(states[:, : model.hidden_size], [19, 21]).clone(), models


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(model, marks=() if model in QUICK else pytest.mark.slow)
        for model in [DEEP_GEMMA if each == "gemma4_e" else each for each in combination.MODELS]
        if model not in tiny.FORMATS or model == "gptq-int4-act-order"
    ],
)
def test_the_most_stages_give_the_bits_of_one_and_hold_each_layer_once(model):
    config = config_of(model)
    found = outline(open_target(config), 64)
    layers = len(found.layers)
    stages = partition(model, found, layers - len(found.ties), None)
    assert len(stages) > 1

    taps = [layers, 0, FINAL, 1]
    *expected, (whole,) = through([ALL_LAYERS], config, taps)
    *ours, models = through(stages, config, taps)
    assert all(map(torch.equal, ours, expected))
    for layer, kept in enumerate(whole.keeps):
        assert sum(len(model.keeps[layer]) for model in models) == len(kept)
    # Both ends have a tied table, and all have the few small tensors outside the layers.
    table = 4 * whole.vocab_size * whole.hidden_size
    assert 0 <= sum(model.weight_bytes for model in models) - whole.weight_bytes < 1.7 * table


def depths(layers, output, count, ties=(), given=None):
    stages = partition("m", Outline(layers, output, dict.fromkeys(ties, "a reason")), count, given)
    return [(stage.end or len(layers)) - stage.first for stage in stages]


def test_stages_are_balanced_by_their_work():
    assert depths([10] * 32, 0, 4) == [8] * 4
    assert depths([10] * 32, 60, 2) == [19, 13]
    assert depths([10] * 6, 1000, 3) == [2, 3, 1]
    assert depths([1, 1, 1, 30, 30, 30, 30], 0, 2) == [5, 2]
    assert depths([10] * 8, 0, 2, ties=[3, 4]) == [5, 3]
    assert depths([10] * 8, 0, 3, given="1, 6,1") == [1, 6, 1]


@pytest.mark.parametrize("given", ["4,3", "8", "8,0", "9,-1", "4,four", "2,2,4", "4,4,"])
def test_a_partition_must_have_each_layer_once(given):
    with pytest.raises(ConfigError, match="2 positive numbers that add up to the model's 8 layers"):
        depths([1] * 8, 0, 2, given=given)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("llama", {"pipeline_parallel_size": 3}, "at least one layer.*at most 2"),
        (DEEP_GEMMA, {"pipeline_parallel_size": 4}, "share a KV.*at most 3"),
        (DEEP_GEMMA, {"pipeline_layer_partition": "3,3"}, "at layer 3.*share a KV"),
        ("qwen3_vl with images", {"pipeline_layer_partition": "1,2"}, "image encoder adds to"),
    ],
)
def test_a_cut_that_is_impossible_is_refused_with_its_reason(model, settings, message):
    with pytest.raises(ConfigError, match=message):
        plan_stages(config_of(model, **{"pipeline_parallel_size": 2} | settings))


@pytest.mark.slow
def test_transformers_code_is_not_cut_where_more_than_one_state_would_cross():
    """Each layer of this one also reads the embeddings."""
    folder = tiny.shared("gemma4_e", num_kv_shared_layers=0)
    config = EngineConfig(model=str(folder), model_impl="transformers", pipeline_parallel_size=2)
    with pytest.raises(ConfigError, match=r"more than one state.*at most 1"):
        plan_stages(config)
