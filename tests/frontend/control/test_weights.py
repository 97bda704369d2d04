"""New weights and sleep in an `LLM`, against engines that were started on those weights."""

import shutil

import psutil
import pytest
import torch
from safetensors.torch import save_file

from surefoot import LLM, EngineUnavailable, InvalidRequest, SamplingParams, WeightVersionSpan
from tests import tiny
from tests.frontend.control.helpers import PARAMS, PROMPT, answer, fresh, tensors_of, trained
from tests.frontend.helpers import SMALL
from tests.workers.ranks.conftest import faults
from tests.workers.ranks.helpers import followers

__all__ = ["faults"]

NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"


def stored(llm):
    """The files in which it holds tensors that were sent."""
    root = llm._controller._store.new_path().parent
    return [path for path in root.rglob("*") if path.is_file() and path.suffix != ".json"]


def with_tensors(source, folder, tensors):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def test_nothing_cached_outlives_the_weights_and_outputs_name_them(tiny_llama):
    new = trained(tiny_llama)
    with LLM(tiny_llama, **SMALL, weight_version="base") as llm:
        assert answer(llm) != fresh(new) and llm.get_weight_version() == "base"
        llm.update_weights_from_disk(new)
        [output] = llm.generate(PROMPT, PARAMS, use_tqdm=False)
        assert output.num_cached_tokens == 0 and answer(llm) == fresh(new)
        assert output.outputs[0].weight_versions == [WeightVersionSpan("1", 0, 12)]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["reference", "cuda"])
def test_the_other_backends_take_new_weights_too(device):
    old = tiny.shared("llama", num_hidden_layers=1, num_key_value_heads=1)
    settings = SMALL | {"device": device, "speculation": False, "max_num_batched_tokens": 4}

    def scores(llm):
        [output] = llm.generate([[5, 6]], SamplingParams(max_tokens=0, prompt_logprobs=1), False)
        return output.prompt_logprobs

    with LLM(old, **settings) as llm, LLM(trained(old), **settings) as started:
        llm.sleep()
        llm.update_weights_from_tensor(tensors_of(trained(old)))
        llm.wake_up()
        assert scores(llm) == scores(started)


@pytest.mark.slow
def test_tensors_replace_only_themselves_and_need_no_other_file(tiny_llama, tmp_path):
    old, new = tensors_of(tiny_llama), tensors_of(trained(tiny_llama))
    start = shutil.copytree(tiny_llama, tmp_path / "start")
    with LLM(start, **SMALL, quantization="int4") as llm:
        llm.update_weights_from_tensor({NORM: new[NORM]})
        mixed = with_tensors(tiny_llama, tmp_path / "mixed", old | {NORM: new[NORM]})
        assert answer(llm) == fresh(mixed, quantization="int4")
        shutil.rmtree(start)

        llm.start_weight_update()
        llm.update_weights_from_tensor(old.items())
        for name in new.keys() - {NORM}:
            llm.update_weights_from_tensor([(name, new[name].t().contiguous().t())])
        llm.update_weights_from_tensor({NORM: new[NORM]})
        assert answer(llm) == fresh(mixed, quantization="int4")
        llm.finish_weight_update("step 2")
        assert answer(llm) == fresh(trained(tiny_llama), quantization="int4")
        assert len(files := stored(llm)) == len(new)
    assert not files[0].exists()


@pytest.mark.slow
def test_a_tied_matrix_follows_under_both_of_its_names(tmp_path):
    tied = tiny.shared("llama", tie_word_embeddings=True)
    old, new = tensors_of(tied), tensors_of(trained(tied))
    twice = with_tensors(tied, tmp_path / "twice", old | {"lm_head.weight": old[EMBEDDING].clone()})
    with LLM(twice, **SMALL) as llm:
        llm.update_weights_from_tensor(new)
        assert answer(llm) == fresh(trained(tied))
        llm.update_weights_from_tensor(old | {"lm_head.weight": old[EMBEDDING]})
        assert answer(llm) == fresh(tied)


@pytest.mark.slow
def test_a_bad_update_changes_nothing(tiny_llama, tmp_path):
    new = tensors_of(trained(tiny_llama))
    cut = with_tensors(tiny_llama, tmp_path / "cut", new)
    with open(cut / "model.safetensors", "r+b") as file:
        file.truncate(file.seek(-4, 2))
    with LLM(tiny_llama, **SMALL) as llm:
        disk, tensors = llm.update_weights_from_disk, llm.update_weights_from_tensor
        for update, given, cause in [
            (disk, cut, "is truncated"),
            (disk, tmp_path / "none", "does not exist"),
            (disk, tiny.shared("gpt2"), "another architecture"),
            (tensors, new | {NORM: torch.ones(3)}, f"{NORM} has shape"),
            (tensors, {"model.nrom.weight": new[NORM]}, "no tensor 'model.nrom.weight'"),
            (tensors, {NORM: new[NORM].cfloat()}, "complex64"),
            (tensors, {NORM: [1.0]}, "a name and a tensor"),
            (tensors, {}, "no tensors"),
        ]:
            with pytest.raises(InvalidRequest, match=cause):
                update(given)

        llm.start_weight_update()
        tensors(new)
        with pytest.raises(InvalidRequest):
            tensors({NORM: None})
        with pytest.raises(InvalidRequest, match="A part of the update failed"):
            llm.finish_weight_update()
        assert (answer(llm), llm.get_weight_version()) == (fresh(tiny_llama), "default")
        assert not stored(llm)


@pytest.mark.slow
def test_weights_that_have_changed_on_disk_are_never_taken_for_the_old(tiny_llama, tmp_path):
    new, folder = trained(tiny_llama), shutil.copytree(tiny_llama, tmp_path / "run")
    with LLM(folder, **SMALL) as llm:
        llm.sleep()
        with_tensors(new, folder, tensors_of(new))
        with pytest.raises(InvalidRequest, match="have changed"):
            llm.update_weights_from_tensor({NORM: tensors_of(new)[NORM]})
        with pytest.raises(InvalidRequest, match="have changed"):
            llm.wake_up()
        with pytest.raises(EngineUnavailable, match="asleep"):
            answer(llm)
        assert not llm.wake_up(["weights"])
        llm.update_weights_from_disk(folder)
        assert llm.is_sleeping() and llm.wake_up(["kv_cache"])
        assert answer(llm) == fresh(new)


@pytest.mark.slow
def test_sleep_gives_memory_back_and_updates_keep_none():
    wide = tiny.shared("llama", hidden_size=512, intermediate_size=4096, head_dim=512)
    weights = (wide / "model.safetensors").stat().st_size
    resident = lambda: psutil.Process().memory_info().rss  # noqa: E731
    with LLM(wide, **SMALL, self_draft=True, speculative_policy="fixed") as llm:
        before = answer(llm)
        llm.update_weights_from_disk(wide)
        awake = resident()
        llm.update_weights_from_disk(wide)
        assert resident() < awake + weights / 4
        prompts = [[token] * 256 for token in range(4)]
        llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
        full = resident()
        llm.release_memory_occupation(["kv_cache"])
        assert resident() < full - 4 * 256 * 2 * 512 * 4
        llm.sleep()
        assert resident() < awake - 0.9 * weights
        assert llm.wake_up() and answer(llm) == before


@pytest.mark.slow
def test_ranks_update_together_and_keep_the_update_when_one_is_lost(tiny_llama, faults):
    new = trained(tiny_llama)
    with LLM(tiny_llama, **SMALL, tensor_parallel_size=2, quantization="int8") as llm:
        old = answer(llm)
        with pytest.raises(InvalidRequest, match="has shape"):
            llm.update_weights_from_tensor({NORM: torch.ones(3)})
        (faults / "damaged-shard").touch()  # Rank 0 succeeds.
        with pytest.raises(InvalidRequest, match="Rank 1: Its shard is damaged"):
            llm.update_weights_from_disk(new)
        (faults / "damaged-shard").unlink()
        assert answer(llm) == old
        llm.sleep()
        llm.update_weights_from_tensor(tensors_of(new))
        llm.wake_up()
        updated = answer(llm)
        [follower] = followers()
        follower.kill()
        assert answer(llm) == updated != old  # From ranks that were started on the new weights.
