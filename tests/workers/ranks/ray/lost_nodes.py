"""Runs in the namespace of the head, which holds only the front: see test_namespaces.py."""

import contextlib
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.servers import launch, wait_until
from tests.workers.ranks.helpers import followers
from tests.workers.ranks.ray.clusters import (
    actors,
    engines,
    host,
    ip,
    kill_node,
    leftovers,
    ray_node,
)
from tests.workers.ranks.ray.two_nodes import MODEL

CLIENTS = 64
TOKENS = 24


def stream(server, seed, pieces):
    body = {"prompt": f"{seed} goats", "max_tokens": TOKENS, "ignore_eos": True, "logprobs": 0}
    body |= {"temperature": seed % 3 / 2, "seed": seed, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as reply:
        assert reply.status_code == 200
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                found = json.loads(line.removeprefix("data: "))["choices"][0]["logprobs"]
                pieces += zip(found["tokens"], found["token_logprobs"], strict=True)


def answers(server, strike=None):
    streams = [[] for _ in range(CLIENTS)]
    with ThreadPoolExecutor(CLIENTS) as pool:
        jobs = [pool.submit(stream, server, *each) for each in enumerate(streams)]
        if strike:
            wait_until(lambda: all(streams), "every stream has begun")
            assert max(map(len, streams)) < TOKENS, "and none has ended"
            strike()
        for job in jobs:
            job.result()
    assert all(len(pieces) == TOKENS for pieces in streams)
    return streams


@contextlib.contextmanager
def always_healthy(server):
    statuses, done = set(), threading.Event()

    def poll():
        while not done.wait(0.1):
            statuses.add(server.http.get("/health").status_code)

    with ThreadPoolExecutor() as pool:
        polling = pool.submit(poll)
        try:
            yield
        finally:
            done.set()
    polling.result()
    assert statuses == {200}


def lose_nodes(server, nodes, replicas):
    """`nodes` has the pid of each node by its number, and loses the one that is killed."""

    def victim():
        """A node with a follower if there is one, or else the node that has the fewest engines."""
        held = {node: len(followers(pid)) for node, pid in nodes.items() if followers(pid)}
        held = held or {node: len(engines(pid)) for node, pid in nodes.items() if engines(pid)}
        return min(held, key=held.get)

    def await_replacement(restarts):
        wait_until(
            lambda: server.metric("surefoot:engine_restarts_total") == restarts, "it is lost"
        )
        wait_until(lambda: server.metric("surefoot:engine_up") == replicas, "it is replaced")

    def await_clearing(node):
        wait_until(lambda: not actors(nodes[node]) + engines(nodes[node]), "it has ended itself")

    assert all(len(actors(pid)) <= 1 for pid in nodes.values()), "they must be spread"
    undisturbed = answers(server)

    killed = nodes.pop(victim())
    assert answers(server, lambda: kill_node(killed)) == undisturbed
    await_replacement(1)

    busy = victim()
    assert answers(server, lambda: ip(f"link set wire{busy} down")) == undisturbed
    await_replacement(2)
    await_clearing(busy)

    idle = victim()
    ip(f"link set wire{idle} down")
    await_replacement(3)
    await_clearing(idle)
    assert answers(server) == undisturbed


def main(spaces, cpus, replicas, *flags):
    flags += ("--data-parallel-size", replicas, "--data-parallel-backend", "ray", "--threads", 1)
    flags += ("--watchdog-timeout", 10, "--max-total-tokens", 8192, "--no-speculation")
    with contextlib.ExitStack() as cluster:
        _, head = cluster.enter_context(ray_node(host(0), cpus=0))
        nodes = {}
        for node, space in enumerate(spaces.split(","), 1):
            there = ["ip", "netns", "exec", space]
            nodes[node], _ = cluster.enter_context(ray_node(host(node), cpus, head, there))
        with launch(MODEL, *flags, env={"RAY_ADDRESS": head}) as server:
            try:
                with always_healthy(server):
                    lose_nodes(server, nodes, int(replicas))
            finally:
                print(*(line for line in server.log().splitlines() if "/v1/" not in line), sep="\n")
        assert leftovers(head) == []
        assert not any(actors(pid) + engines(pid) for pid in nodes.values())


if __name__ == "__main__":
    main(*sys.argv[1:])
