"""How the front and the engine's process talk: MessagePack frames over a private socket pair."""

import struct
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from surefoot.core.config import EngineConfig
from surefoot.core.messages import Command, EngineInfo, StepResult

_LENGTH = struct.Struct("<Q")


class Start(Struct, tag=True):
    config: EngineConfig
    log_level: int


class Ping(Struct, tag=True):
    """Answered at once, also in the middle of a step."""


class Pong(Struct, tag=True):
    progress: int  # Changes as long as the engine gets anything done.


class Log(Struct, tag=True):
    logger: str
    level: int
    message: str


class Ready(Struct, tag=True):
    """Follows `EngineInfo`, once the vocabulary has been taken in."""


class StartFailed(Struct, tag=True):
    error_type: str
    message: str


ToEngine = Start | Ping | Command
ToFront = EngineInfo | Ready | StartFailed | StepResult | Pong | Log


def frame(message: Struct) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


class Frames:
    """Cuts a stream of bytes into messages of one type."""

    def __init__(self, message_type: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(message_type)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Any]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            body = buffer[_LENGTH.size : end]
            del buffer[:end]
            yield self._decoder.decode(body)
