"""A rank other than 0. It decides nothing, and carries out commands until rank 0 is gone."""

import gc
import logging
import os
import socket
import threading
import time
import traceback
from collections.abc import Sequence
from typing import NoReturn, get_args

from msgspec.structs import astuple, replace

from surefoot.backends.cpu.threads import pinned
from surefoot.backends.ops import Backend
from surefoot.backends.ranks import Group
from surefoot.core.config import EngineConfig, max_steps_in_flight
from surefoot.core.errors import EngineUnavailable, RankLost, SurefootError
from surefoot.core.messages import Refusal
from surefoot.core.orders import WorkerOrder
from surefoot.system.channel import Channel, Failure, forward_log
from surefoot.workers.local import LocalWorker
from surefoot.workers.rank_setup import RankSetup
from surefoot.workers.ranks.layout import Connections, connect
from surefoot.workers.ranks.messages import (
    HEARTBEAT_SECONDS,
    Allocate,
    Assignment,
    BackendOpen,
    Committed,
    CopySlots,
    Heartbeat,
    Hello,
    Joined,
    Launch,
    Loaded,
    Prepared,
    Project,
    Ready,
    Role,
    Taps,
    ToFollower,
)
from surefoot.workers.ranks.page_tables import ReceivedTables
from surefoot.workers.sizing import CacheSizes, MemoryProfile

_groups: list[Group] = []  # This process's, which each heartbeat checks.
_workers: list[LocalWorker] = []  # Once it has loaded, each heartbeat gives its progress.


def follow(connection: socket.socket) -> NoReturn:
    channel = Channel(connection, ToFollower)
    channel.send(Hello.here())
    threading.Thread(target=_send_heartbeats, args=[channel], name="heartbeat", daemon=True).start()
    forward_log(channel.send, logging.WARNING)
    try:
        _serve(channel)
    except EOFError:
        os._exit(0)
    except BaseException as error:
        heard = channel.send(Failure.of(error))
        if heard and not isinstance(error, SurefootError | MemoryError):
            traceback.print_exc()
        os._exit(1)  # A normal exit would wait for the backend's threads.


def _serve(channel: Channel) -> NoReturn:
    assignment: Assignment = channel.receive()
    with pinned(*assignment.cores) as threads:
        setup = _FollowerSetup(channel, assignment, threads)
        _workers.append(worker := LocalWorker(assignment.config, setup=setup))
        _, inlet, outlet = setup.connections
        passes = max_steps_in_flight(assignment.config)
        tables = {role: ReceivedTables(passes) for role in get_args(Role)}
        receive_next = None
        gc.freeze()
        gc.enable()
        channel.send(Ready())
        while True:
            match channel.receive():
                case Launch(role, updates, step, extends):
                    owner = worker.draft if role == "draft" and worker.draft else worker.target
                    for update in updates:
                        if isinstance(update, CopySlots):
                            owner.copy_slots(*astuple(update))
                        else:
                            owner.replay(update)
                    batch = tables[role].restore(step.batch, extends)
                    if role == "head" and worker.head:
                        worker.head.forward(batch)
                        continue
                    if inlet:
                        (receive_next or owner.expect(batch, inlet))()
                        receive_next, following = None, channel.peek()
                        if isinstance(following, Launch):  # Its input can travel during this pass.
                            receive_next = owner.expect(following.step.batch, inlet)
                    owner.launch(replace(step, batch=batch))
                    if outlet:
                        owner.pass_on(outlet)
                case Project(role, rows):
                    getattr(worker, role).project(rows)
                case order:
                    _take_part(channel, worker, order)


def _take_part(channel: Channel, worker: LocalWorker, order: WorkerOrder) -> None:
    commit = refusal = None
    try:
        commit = worker.prepare(order)
    except EngineUnavailable:
        raise
    except Exception as error:
        refusal = Refusal.of(error)
    channel.send(Prepared(refusal))
    if channel.receive().agreed and commit:
        commit()
        channel.send(Committed())


class _FollowerSetup(RankSetup):
    def __init__(self, channel: Channel, assignment: Assignment, threads: int) -> None:
        super().__init__(assignment.seat.rank, assignment.gpu, threads, assignment.seat.stage)
        self.connections = Connections()
        self._channel = channel
        self._seat = assignment.seat

    def join_group(self, config: EngineConfig, fingerprint: str, backend: Backend) -> Group | None:
        self._channel.send(BackendOpen(fingerprint))
        self._channel.receive()
        self.connections = connect(self._seat, backend, _groups.append)
        self._channel.send(Joined())
        return self.connections.group

    def agree_on_taps(self, own: Sequence[int]) -> Sequence[int]:
        agreed: Taps = self._channel.receive()
        return agreed.taps

    def cache_sizes(self, config: EngineConfig, profile: MemoryProfile, context: int) -> CacheSizes:
        self._channel.send(Loaded(profile))
        allocate: Allocate = self._channel.receive()
        return allocate.sizes


def _send_heartbeats(channel: Channel) -> NoReturn:
    while channel.send(Heartbeat(sum([worker.progress() for worker in _workers]))):
        time.sleep(HEARTBEAT_SECONDS)
        try:
            for group in _groups:
                group.check()
        except RankLost as error:
            channel.send(Failure.of(error))
            os._exit(1)
    os._exit(0)  # Rank 0 is gone, and we may be loading, or waiting for it in a collective.
