"""A checkpoint with one random fault loads and runs, or is refused in one line."""

import json
import math
from copy import deepcopy
from functools import partial
from random import Random

import pytest

from surefoot.checkpoints import open_checkpoint
from surefoot.core.errors import CheckpointError, ConfigError
from surefoot.models import context_length
from surefoot.models.heads import is_head, load_head
from tests import tiny, tiny_heads
from tests.checkpoints.packers import compressed_settings, gptq, gptq_settings, quantize_checkpoint
from tests.models.helpers import copy, load, model_logprobs

CASES = 30
ODD_VALUES = [
    *(None, True, 0, -1, 1, 3, 2.5, 1e-320, 1e308, 4096, 2**22, 2**31 - 1, 10**12, 10**30, 10**400),
    *(math.nan, math.inf, "", "x", "a\nb", "\0", "\ud800", "x" * 5000, "F16", "I8", "F8_E8M0"),
    *([], [[]], [0, 0], [-1, 10**30], ["x"], {}, {"type": []}, {"x": {"y": 1}}),
]
# Settings that the tiny checkpoints lack.
ROPES = [
    {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "beta_fast": 32}
    | {"mscale": 1.0, "mscale_all_dim": 0.5, "attn_factor": 1.0, "extrapolation_factor": 1.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0, "partial_rotary_factor": 0.5},
]


def entries(value):
    """Each container in a JSON value, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield value, key
        yield from entries(value[key])


def mutate(document, random, within=None):
    """Replace or delete one value, at any depth."""
    document = deepcopy(document)
    container, key = random.choice(list(entries(document[within] if within else document)))
    if random.random() < 0.1:
        del container[key]
    else:
        container[key] = random.choice(ODD_VALUES)
    return document


def run_model(folder):
    checkpoint = open_checkpoint(folder)
    assert checkpoint.identity and checkpoint.precision and context_length(checkpoint) > 0
    model_logprobs(load(folder, "cpu", max_model_len=4)[1], [5, 6])


def fuzz(path, contents, use=run_model):
    refused = 0
    for content in contents:
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        try:
            use(path.parent)
        except (CheckpointError, ConfigError) as error:
            assert "\n" not in str(error)
            refused += 1
    assert refused


def fuzz_json(path, seed, within=None, use=run_model):
    document, random = json.loads(path.read_text()), Random(seed)
    fuzz(path, (mutate(document, random, within) for _ in range(CASES)), use)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_config_of_each_family(tmp_path, family):
    fuzz_json(copy(tiny.shared(family), tmp_path) / "config.json", family)


@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
def test_rope_settings(tmp_path, tiny_llama, rope):
    folder = copy(tiny_llama, tmp_path, rope_parameters=rope, max_position_embeddings=2)
    fuzz_json(folder / "config.json", rope["rope_type"], within="rope_parameters")


@pytest.mark.slow
@pytest.mark.parametrize("format", tiny.FORMATS)
def test_quantization_settings(tmp_path, format):
    folder = copy(tiny.shared_quantized(format), tmp_path)
    fuzz_json(folder / "config.json", format, within="quantization_config")


@pytest.mark.parametrize("kind", tiny_heads.KINDS)
def test_the_config_of_each_head(tmp_path, tiny_llama, kind):
    def load_as_head(folder):
        if is_head(head := open_checkpoint(folder)):
            load_head(head, open_checkpoint(tiny_llama), target, max_model_len=4)

    _, target = load(tiny_llama, "cpu")
    folder = tiny_heads.build(tmp_path, kind, tiny_llama, steps=0)
    fuzz_json(folder / "config.json", kind, use=load_as_head)


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_act": "\ud800"},
        {"architectures": ["a\nb"]},
        {"intermediate_size": 2**31 - 1},
        {"head_dim": 2**22},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 1e308}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 2, "beta_fast": math.inf}},
        {"rope_scaling": {"rope_type": "yarn", "original_max_position_embeddings": 10**400}},
        {"quantization_config": compressed_settings("dense", type="a\nb")},
    ],
    ids=range(8),
)
def test_configs_that_fuzzing_has_found(tmp_path, tiny_llama, changes):
    path = copy(tiny_llama, tmp_path) / "config.json"
    fuzz(path, [json.loads(path.read_text()) | changes])


def test_a_group_size_beyond_int64_is_one_group(tmp_path):
    settings = gptq_settings(group_size=10**30)
    run_model(quantize_checkpoint(tiny.shared(), tmp_path, settings, partial(gptq, group_size=-1)))


def test_the_index_of_shards(tmp_path):
    folder = copy(tiny.shared(max_shard_size="200KB"), tmp_path)
    fuzz_json(folder / "model.safetensors.index.json", 0)


@pytest.mark.parametrize("format", ["gptq-int4-act-order", "compressed-int4", "fp8-block"])
def test_the_header_of_a_safetensors_file(tmp_path, format):
    path, random = copy(tiny.shared_quantized(format), tmp_path) / "model.safetensors", Random(0)
    whole = path.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")

    def damaged():
        if random.random() < 0.3:
            place = random.choice([random.randrange(8), random.randrange(end)])
            return whole[:place] + random.randbytes(1) + whole[place + 1 :]
        header = json.dumps(mutate(json.loads(whole[8:end]), random)).encode()
        return len(header).to_bytes(8, "little") + header + whole[end:]

    fuzz(path, (damaged() for _ in range(CASES)))
