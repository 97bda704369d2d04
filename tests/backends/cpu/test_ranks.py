"""The collectives, over shared memory and gloo, and what becomes of them when a rank goes."""

import os
import sys
import threading
import time
from contextlib import closing

import psutil
import pytest
import torch

from surefoot.backends.cpu.backend import CpuBackend
from surefoot.backends.cpu.threads import pinned, rank_cpus, thread_cpus
from surefoot.backends.ranks import RankSpec, Rendezvous, open_group
from surefoot.core.batch import Span
from tests.models.helpers import on_ranks

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
transports = pytest.mark.parametrize("shared", [pytest.param(True, marks=linux), False])


def part_of(rank, rows, width):
    """Of such different sizes that any other order of adding changes the bits."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(rows, width, generator=generator) * 10.0 ** (rank % 3)


def summed(group, part):
    out = torch.empty_like(part)
    group.sum(part, out)
    return out


@transports
@pytest.mark.parametrize("size", [1, 2, 3, 7, 8])
def test_sums_run_in_pairs_and_parts_are_gathered(size, shared):
    shapes = [(1, 1), (3, 577), (1, 64), (67, 4099), (2, 5)]  # One exceeds a slot.

    def work(backend, group):
        assert group.transport == ("shared memory" if shared else "gloo")
        for rows, width in shapes:
            parts = [part_of(rank, rows, width) for rank in range(size)]
            a, b, c, d, e, f, g, h = parts + [0] * (8 - size)
            expected = ((a + b) + (c + d)) + ((e + f) + (g + h))
            assert torch.equal(summed(group, parts[group.rank]), expected)

            parts = [part[:, : 1 + width // (1 + rank % 2)] for rank, part in enumerate(parts)]
            own, widths = parts[group.rank].contiguous(), [part.shape[1] for part in parts]
            whole = torch.cat(parts, dim=1)
            assert torch.equal(group.gather(own, widths), whole[: 0 if group.rank else rows])
            assert torch.equal(backend.join_ranks(own, group, widths), whole)
            as_runs = backend.join_ranks(own.view(1, -1), group, widths, runs=rows)
            assert torch.equal(as_runs, whole.view(1, -1))

    on_ranks(size, work, shared_memory=shared)


@linux
def test_many_rounds_with_more_ranks_than_cores():
    def work(backend, group):
        table = backend.matrix(torch.full((1, 40), float(group.rank)))

        def forward(rows):
            own = total = backend.embed(table, rows)
            for _ in range(2000):
                counted = backend.add(total, own) if group.rank == 0 else own
                total = backend.sum_ranks(counted, group)
            return total

        return backend.compile(forward, 1, eager=False)([Span([0], 0, [0])])

    assert all(result.eq(2000 * sum(range(8))).all() for result in on_ranks(8, work))


@transports
def test_waiting_is_neither_work_nor_progress(shared):
    backends, seen = {}, []

    def work(backend, group):
        backends[group.rank] = backend
        if group.rank == 1:
            for _ in range(2):
                time.sleep(0.2)
                seen.append((backends[0].progress(), time.process_time()))
        backend.sum_ranks(torch.ones(1, 8), group)

    on_ranks(2, work, shared_memory=shared)

    (progress, cpu), (later_progress, later_cpu) = seen
    assert later_progress == progress and later_cpu - cpu < 0.05


@transports
def test_another_thread_can_end_a_wait(shared):
    ended = threading.Event()

    def work(backend, group):
        if group.rank == 1:
            assert ended.wait(10)
            return
        threading.Timer(0.05, group.close).start()
        for _ in range(2):
            with pytest.raises(RuntimeError, match="has left"):
                summed(group, torch.ones(1, 8))
        ended.set()

    on_ranks(2, work, shared_memory=shared)


@linux
def test_ranks_that_are_out_of_step_fail():
    def work(backend, group):
        with pytest.raises(RuntimeError, match="out of step"):
            summed(group, torch.ones(1 + group.rank, 8))

    on_ranks(2, work)


@linux
def test_ranks_that_cannot_share_memory_say_so_and_use_gloo(monkeypatch, caplog):
    def forbidden(name):
        raise PermissionError("memfd_create is forbidden")

    monkeypatch.setattr(os, "memfd_create", forbidden)

    results = on_ranks(3, lambda _, group: (group.transport, summed(group, torch.ones(1, 1))))

    assert results == [("gloo", 3)] * 3
    assert caplog.text.count("on rank 0, memfd_create is forbidden") == 1


@pytest.mark.slow
@linux
def test_a_killed_rank_ends_the_wait_and_all_listen_on_loopback_alone():
    script = """if True:
        import sys, time
        from surefoot.backends.cpu.backend import CpuBackend
        from surefoot.backends.ranks import RankSpec, open_group
        backend = CpuBackend("float32", "portable", 1)
        specs = RankSpec(1, 2, sys.argv[1]), RankSpec(1, 2, sys.argv[2], shared_memory=False)
        groups = [open_group(spec, backend) for spec in specs]
        time.sleep(60)
    """

    def listening(process):
        return {c.laddr for c in process.net_connections() if c.status == psutil.CONN_LISTEN}

    backend, us = CpuBackend("float32", "portable", 1), psutil.Process()
    before = listening(us)
    with closing(Rendezvous()) as first, closing(Rendezvous()) as second:
        peer = psutil.Popen([sys.executable, "-c", script, first.address, second.address])
        try:
            specs = (
                RankSpec(0, 2, first.address),
                RankSpec(0, 2, second.address, shared_memory=False),
            )
            groups = [open_group(spec, backend) for spec in specs]
            assert [group.transport for group in groups] == ["shared memory", "gloo"]
            assert {a.ip for a in (listening(us) - before) | listening(peer)} == {"127.0.0.1"}
            assert not [m for m in peer.memory_maps() if m.path.startswith("/dev/shm")]

            threading.Timer(0.1, peer.kill).start()
            for group, message in zip(groups, ["Rank 1 has left", None], strict=True):
                with closing(group), pytest.raises(RuntimeError, match=message):
                    summed(group, torch.ones(1, 8))
        finally:
            peer.kill()
            peer.wait()
    assert listening(us) == before and not os.path.exists(first.address)


def test_ranks_get_whole_cores_of_one_node_and_threads_a_node(tmp_path, monkeypatch):
    """Two nodes whose CPUs alternate, each with four cores of two threads."""
    for cpu in range(16):
        folder = tmp_path / f"sys/devices/system/cpu/cpu{cpu}"
        for name in ("topology", f"node{cpu % 2}"):
            (folder / name).mkdir(parents=True)
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)

    assert rank_cpus(1, 2, tmp_path) == set(range(1, 16, 2))
    assert [rank_cpus(index, 4, tmp_path) for index in (0, 3)] == [{0, 8, 2, 10}, {5, 13, 7, 15}]
    assert rank_cpus(0, 9, tmp_path) == set()
    even, odd = list(range(0, 16, 2)), list(range(1, 16, 2))
    assert thread_cpus(6, tmp_path) == [even] * 3 + [odd] * 3
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {*even, 1})
    assert thread_cpus(5, tmp_path) == [even] * 4 + [[1]]
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(odd))
    assert thread_cpus(4, tmp_path) == []


@linux
def test_pinning_is_undone():
    before = os.sched_getaffinity(0)
    with pinned(1, 2) as threads:
        assert threads >= 1
        inside = os.sched_getaffinity(0)

    assert os.sched_getaffinity(0) == before
    assert inside == (rank_cpus(1, 2) or before)
