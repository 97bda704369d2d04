"""Weights that the chosen number format cannot hold are kept as floats, or refused."""

import pytest

from surefoot.core.errors import CheckpointError
from tests.models.helpers import DEVICES, copy, divergence, edit_tensors, load, logprobs
from tests.models.test_shards import assert_like_whole, sharded

UP, DOWN = (f"model.layers.0.mlp.{name}_proj" for name in ("up", "down"))


def rescaled(source, folder, factor):
    """The same function, from one matrix of huge weights and one of tiny weights."""
    factors = {f"{UP}.weight": factor, f"{DOWN}.weight": 1 / factor}
    return edit_tensors(
        copy(source, folder), lambda tensors: {n: t * factors.get(n, 1) for n, t in tensors.items()}
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "tolerance"), [("int8", 0.01), ("int4", 0.5)])
def test_weights_beyond_the_range_of_scales_stay_floats(
    tmp_path, tiny_llama, caplog, device, kind, tolerance
):
    folder = rescaled(tiny_llama, tmp_path, 2.0**27)
    assert divergence(logprobs(folder, device, quantization=kind), logprobs(tiny_llama)) < tolerance
    assert f"{UP} stays in float32" in caplog.text and f"{DOWN} stays in float32" in caplog.text


@pytest.mark.parametrize("tiny_rows", [64, 128])
def test_ranks_keep_tiny_weights_as_floats_only_if_one_rank_would(tmp_path, tiny_llama, tiny_rows):
    def shrink(tensors):
        tensors[f"{UP}.weight"][:tiny_rows] *= 2.0**-22
        tensors[f"{DOWN}.weight"][:, :tiny_rows] *= 2.0**18
        return tensors

    folder = edit_tensors(copy(tiny_llama, tmp_path), shrink)
    assert_like_whole(folder, sizes=[2], quantization="int8")


def test_ranks_refuse_to_quantize_huge_weights(tmp_path, tiny_llama):
    with pytest.raises(CheckpointError, match=rf"{UP} cannot be quantized on several ranks"):
        sharded(rescaled(tiny_llama, tmp_path, 2.0**27), 2, quantization="int8")


@pytest.mark.parametrize("kind", [None, "int8"])
def test_weights_beyond_the_range_of_float16_are_refused(tmp_path, tiny_llama, kind):
    with pytest.raises(CheckpointError, match=rf"{UP} has weights of up to .*--dtype bfloat16"):
        load(rescaled(tiny_llama, tmp_path, 2.0**20), precision="float16", quantization=kind)
