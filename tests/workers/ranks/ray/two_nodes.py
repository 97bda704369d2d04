"""Runs in the first node's network namespace, and is given the second's: see test_namespaces.py."""

import sys
from concurrent.futures import ThreadPoolExecutor

from tests.servers import launch, wait_until
from tests.workers.ranks.helpers import followers
from tests.workers.ranks.ray.clusters import host, ray_node

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOSTS = host(0), host(1)
QUESTIONS = ["Why is the sky blue?", "Write a poem about a goat.", "Explain a hash table."]
TOKENS = 48


def answer(server, seed, pieces):
    for chunk in server.openai().chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": QUESTIONS[seed]}],
        max_tokens=TOKENS,
        temperature=0.4 * seed,
        seed=seed,
        logprobs=True,
        stream=True,
        extra_body={"ignore_eos": True},
    ):
        for choice in chunk.choices:
            entries = choice.logprobs.content if choice.logprobs else []
            pieces += [(entry.token, entry.logprob) for entry in entries]


def answers(server, meanwhile=lambda streams: None):
    streams = [[] for _ in QUESTIONS]
    with ThreadPoolExecutor() as pool:
        jobs = [pool.submit(answer, server, *each) for each in enumerate(streams)]
        meanwhile(streams)
        for job in jobs:
            job.result()
    assert all(len(stream) == TOKENS for stream in streams)
    return streams


def main(second_namespace):
    elsewhere = ["ip", "netns", "exec", second_namespace]
    flags = ["--tensor-parallel-size", 2, "--distributed-executor-backend", "ray", "--threads", 1]
    with (
        ray_node(HOSTS[0], cpus=1) as (_, head),
        ray_node(HOSTS[1], cpus=1, head=head, prefix=elsewhere) as (second, _),
        launch(MODEL, *flags, env={"RAY_ADDRESS": head}) as server,
    ):
        undisturbed = answers(server)
        [follower] = followers(second)
        assert f"2 ranks on {', '.join(HOSTS)} exchange through gloo" in server.log()

        def kill(streams):
            wait_until(lambda: all(streams), "every stream has begun")
            follower.kill()
            assert max(map(len, streams)) < TOKENS

        assert answers(server, kill) == undisturbed
        assert server.metric("surefoot:engine_restarts_total") == 1
        assert f"Rank 1 on {HOSTS[1]} has died" in server.log()
        assert len(followers(second)) == 1 and followers(second) != [follower]
        print(server.log(), *("".join(token for token, _ in s) for s in undisturbed), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
