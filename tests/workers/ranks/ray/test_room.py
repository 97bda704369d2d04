from collections import Counter

from surefoot.workers.ranks.ray.room import Node, choose_nodes, even_cpus, shortage

EACH = {"CPU": 2, "GPU": 1}


def node(host, free=None, **total):
    return Node(host, host, total, total if free is None else free)


def test_a_shortage_is_counted_in_whole_ranks():
    here, there = node("a", CPU=3, GPU=4), node("b", {"CPU": 60, "GPU": 1}, CPU=64, GPU=1)
    assert shortage([here, there], EACH, 3, "a", {}) == (
        "has room for 2 of the 3 ranks. Each rank needs 2 CPU and 1 GPU. It has 3 CPU and 4 GPU "
        "on a, with 3 CPU and 4 GPU free; 64 CPU and 1 GPU on b, with 60 CPU and 1 GPU free."
    )
    assert shortage([here, there, there], EACH, 3, "a", {}) is None
    assert "room for 0 of" in shortage([node("a", {}, CPU=9, GPU=9)], EACH, 3, "a", {})
    nodes = [node("a", CPU=8), *[there] * 3]
    assert "no room on this node, a" in shortage(nodes, EACH, 3, "a", {})
    assert shortage(nodes, EACH, 3, None, {}) is None


def test_rank_0_needs_only_what_its_actor_lacks():
    nodes = [node("a", {"CPU": 1}, CPU=2, GPU=1), node("b", CPU=2, GPU=1)]
    assert shortage(nodes, EACH, 2, "a", {"CPU": 1, "GPU": 1}) is None
    assert "room for 1 of the 2" in shortage(nodes, EACH, 2, "a", {"CPU": 1})


def test_replicas_are_spread_and_each_takes_few_nodes():
    room, replicas, placed = {"a": 8, "b": 4, "c": 3, "d": 1}, Counter(), []
    while chosen := choose_nodes(room, replicas, 2):
        placed.append("".join(chosen))
        replicas.update(set(chosen))
        for name in chosen:
            room[name] -= 1
    assert placed == ["aa", "bb", "cc", "aa", "bb", "aa", "aa", "dc"]


def test_free_cpus_are_divided_evenly():
    nodes = [node("head"), node("a", CPU=16), node("b", {"CPU": 10}, CPU=16)]
    assert [even_cpus(nodes, ranks) for ranks in (1, 2, 3, 4, 5, 99)] == [16, 10, 8, 5, 5, 1]
