"""What the front and the engine's process say to each other, over a private socket pair."""

from msgspec import Struct

from surefoot.core.config import EngineConfig
from surefoot.core.messages import Command, EngineInfo, StepResult
from surefoot.system.channel import Failure, Log


class Start(Struct, tag=True):
    config: EngineConfig
    log_level: int


class Ping(Struct, tag=True):
    """Answered at once, also in the middle of a step."""


class Pong(Struct, tag=True):
    progress: int  # Changes as long as the engine gets anything done.


class Ready(Struct, tag=True):
    """Follows `EngineInfo`, once the vocabulary has been taken in."""


ToEngine = Start | Ping | Command
ToFront = EngineInfo | Ready | Failure | StepResult | Pong | Log
