"""A user's scripts, which start engines inside actors: see test_actors.py."""

import contextlib
import os
import re
import sys
from pathlib import Path

import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import surefoot
from surefoot.options.args import engine_config
from surefoot.system.ray_context import ray_context
from surefoot.workers.ranks.ray.executor import RayExecutor
from tests.frontend.helpers import SMALL

NOSET = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
PROMPTS = ["The sky", "A goat", "Once"]
GREEDY = {"temperature": 0, "max_tokens": 8}


def texts(llm):
    outputs = llm.generate(PROMPTS, surefoot.SamplingParams(**GREEDY), use_tqdm=False)
    return [output.outputs[0].text for output in outputs]


@ray.remote
class Host:
    def own_gpus(self):
        return sorted(map(int, ray.get_gpu_ids()))

    def gpus(self, **keywords):
        """The backend, and the index of each rank's GPU among those that it sees."""
        config = engine_config({"model": "none", **keywords})
        if config.distributed_executor_backend == "mp":
            return "mp", [ray_context().gpu(rank) for rank in range(config.ranks)]
        executor = RayExecutor(config, gpus=True)
        executor.close()
        return "ray", [location.gpu for location in executor.locations]

    def generate(self, model, **keywords):
        with surefoot.LLM(model, max_total_tokens=4096, **keywords) as llm:
            return texts(llm), live_groups()

    async def stream(self, model, **keywords):
        args = surefoot.AsyncEngineArgs(model, max_total_tokens=4096, **keywords)
        async with surefoot.AsyncLLMEngine.from_engine_args(args) as engine:
            found = []
            for prompt in PROMPTS:
                outputs = engine.generate(prompt, surefoot.SamplingParams(**GREEDY), prompt)
                found.append([output async for output in outputs][-1].outputs[0].text)
            return found, live_groups()


def live_groups():
    return sum(group["state"] != "REMOVED" for group in ray.util.placement_group_table().values())


@contextlib.contextmanager
def hosted(*bundles, **options):
    """Gives a way to call an actor, which is in the first of these bundles if there are any."""
    if bundles:
        group = ray.util.placement_group(list(bundles))
        options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group, 0)
    actor = Host.options(**options).remote()
    yield lambda method, *args, **keywords: ray.get(
        getattr(actor, method).remote(*args, **keywords)
    )
    ray.kill(actor)
    if bundles:
        ray.util.remove_placement_group(group)


def gpus(model):
    """The cluster has four, and another actor holds the first."""
    with hosted(num_gpus=1, num_cpus=0) as other:
        assert other("own_gpus") == [0]
        with hosted(num_gpus=2, num_cpus=0, runtime_env=NOSET) as host:
            own = host("own_gpus")
            assert host("gpus") == ("mp", own[:1]) and own[0]
            assert host("gpus", tensor_parallel_size=2, use_ray=True) == ("mp", own)
            with pytest.raises(surefoot.ConfigError, match="holds 2 of the 3 GPUs"):
                host("gpus", tensor_parallel_size=3, distributed_executor_backend="mp")
        for bundles, held in [([], 1), ([{"GPU": 1}] * 3, 1), ([{"CPU": 1}, *[{"GPU": 1}] * 3], 0)]:
            with hosted(*bundles, num_gpus=held, num_cpus=1 - held, runtime_env=NOSET) as host:
                backend, taken = host("gpus", tensor_parallel_size=3)
                assert (backend, sorted(taken)) == ("ray", [1, 2, 3])
                assert taken[:held] == host("own_gpus")
        with hosted(*[{"GPU": 1}] * 2, num_gpus=1, num_cpus=0) as host:
            assert host("gpus", tensor_parallel_size=2) == ("ray", [0, 0]), "each sees its own"
            with pytest.raises(surefoot.ConfigError, match="group has room for 2 of the 3 ranks"):
                host("gpus", tensor_parallel_size=3)


def cpus(model):
    """Each actor or its group holds all four, so nothing else could be reserved."""
    with surefoot.LLM(model, **SMALL) as llm:
        alone = texts(llm)
    with hosted(num_cpus=4) as host:
        pair = {"tensor_parallel_size": 2, "threads": 1, "use_ray": True, "device": "cpu"}
        assert host("generate", model, **pair) == (alone, 0)
    with hosted({"CPU": 1}, {"CPU": 1}, {"CPU": 2}, num_cpus=1) as host:
        assert host("generate", model, tensor_parallel_size=2) == (alone, 1)
        assert host("stream", model, tensor_parallel_size=2) == (alone, 1)
        assert host("stream", model, data_parallel_size=2) == (alone, 1)


def example(title, model):
    """Runs the script under a heading of the docs. Returns its variables."""
    page = (Path(__file__).parents[4] / "docs/ray.md").read_text()
    script = re.search(rf"# {title}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    variables = {"__name__": "__main__"}
    exec(script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model), variables)
    return variables


def completions(model, prompts):
    with surefoot.LLM(model, **SMALL) as llm:
        params = surefoot.SamplingParams(temperature=0, max_tokens=32)
        return [output.outputs[0].text for output in llm.generate(prompts, params)]


def serve(model):
    from ray import serve

    serve.start(proxy_location="Disabled")  # It would take a fixed port.
    try:
        handle = example("Ray Serve", model)["handle"]
        replies = [handle.complete.remote(prompt) for prompt in PROMPTS]
        assert [reply.result() for reply in replies] == completions(model, PROMPTS)
    finally:
        serve.shutdown()


def data(model):
    rows = example("Ray Data", model)["rows"]
    assert len(rows) == 100
    assert [row["text"] for row in rows] == completions(model, [row["prompt"] for row in rows])


if __name__ == "__main__":
    ray.init(os.environ["RAY_ADDRESS"])
    globals()[sys.argv[1]](sys.argv[2])
