import socket
from random import Random

import pytest

from surefoot.core.errors import CheckpointError, EngineUnavailable
from surefoot.system.channel import Channel, Failure, Frames, Log, frame


@pytest.mark.parametrize("seed", range(10))
def test_messages_survive_any_cut_of_the_stream(seed):
    random = Random(seed)
    sent = [Log("name", i, "é" * random.choice([0, 3, 300])) for i in range(20)]
    data, frames, received = b"".join(map(frame, sent)), Frames(Log), []
    while data:
        cut = random.choice([1, 5, 1000])
        received += frames.feed(data[:cut])
        data = data[cut:]
    assert received == sent


def test_what_was_sent_arrives_after_the_sender_has_gone():
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            assert Channel(theirs, Log).send(Log("name", 1, "last"))
        channel = Channel(ours, Log)
        assert channel.receive().message == "last"
        assert not channel.send(Log("name", 1, "unheard"))
        with pytest.raises(EOFError):
            channel.receive()


@pytest.mark.parametrize(
    ("error", "kind", "text"),
    [
        (CheckpointError("file \udcff"), CheckpointError, "ours: file \\udcff"),
        (OSError("disk"), EngineUnavailable, "foreign: OSError: disk"),
    ],
)
def test_an_error_crosses_with_its_type_if_that_is_ours(error, kind, text):
    [failure] = Frames(Failure).feed(frame(Failure.of(error)))
    raised = failure.error("ours: ", "foreign: ")
    assert (type(raised), str(raised)) == (kind, text)
