from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from surefoot.core.config import EngineConfig
from surefoot.core.errors import CheckpointError, EngineUnavailable, NoRoom
from surefoot.core.messages import EngineInfo
from surefoot.frontend.supervision.restarts import STABLE_SECONDS, RestartPolicy

CONFIG = EngineConfig(model="none", max_total_tokens=32 * 100, max_num_batched_tokens=512)
FIRST = EngineInfo(CONFIG, context_limit=500, vocab_size=9, pages=100, fingerprint="a")


def restart_after(policy, **crash):
    """The next engine's pool and step, and the pause before it."""
    start, sleep = Mock(return_value=Mock(info=FIRST)), Mock()
    policy.record_crash(**crash)
    assert policy.restart(start, sleep) is start.return_value
    [config], [pause] = start.call_args.args, sleep.call_args.args
    return config.max_total_tokens, config.max_num_batched_tokens, pause


@pytest.mark.parametrize(
    "end", [{"uptime": STABLE_SECONDS}, {"uptime": 1, "caused_by_request": True}]
)
def test_a_streak_of_crashes_shrinks_the_engine_and_backs_off_until_it_ends(end):
    policy = RestartPolicy(FIRST)
    seen = [restart_after(policy, uptime=1) for _ in range(30)]
    assert seen[:4] == [(3200, 512, 0), (3200, 512, 0), (1600, 256, 0.25), (800, 128, 0.75)]
    assert seen[-1] == (512, 64, 15)
    assert restart_after(policy, **end) == (3200, 512, 0)


def test_a_start_is_tried_three_times():
    engine, failure = Mock(info=FIRST), CheckpointError("The file is gone.")
    start = Mock(side_effect=[failure, failure, engine])
    assert RestartPolicy(FIRST).restart(start, Mock()) is engine

    start = Mock(side_effect=[failure, failure, failure, engine])
    with pytest.raises(EngineUnavailable, match=r"started again\. The file is gone"):
        RestartPolicy(FIRST).restart(start, Mock())


def test_a_wait_for_room_does_not_shrink_the_engine():
    policy = RestartPolicy(FIRST)
    policy.record_crash(uptime=1)
    start = Mock(side_effect=[NoRoom(), NoRoom(), Mock(info=FIRST)])
    policy.restart(start, Mock())
    start.assert_called_with(CONFIG)


def test_an_engine_that_would_give_other_bits_is_closed():
    engine = Mock(info=replace(FIRST, fingerprint="b"))
    with pytest.raises(EngineUnavailable, match="have changed"):
        RestartPolicy(FIRST).restart(lambda config: engine, Mock())
    engine.close.assert_called_once()
