"""What the front and the engine's process say to each other, over a socket pair or TCP."""

from msgspec import Struct

from surefoot.core.config import EngineConfig
from surefoot.core.messages import Command, Done, EngineInfo, StepResult
from surefoot.frontend.supervision.share import Share
from surefoot.system.channel import Failure, Log


class Start(Struct, tag=True):
    """The first message that the child gets."""

    config: EngineConfig
    log_level: int
    share: Share


class Pong(Struct, tag=True):
    """Answers a ping. Pings have their own socket and thread, so this comes even during a step."""

    progress: int  # Changes as long as the engine gets anything done.


class Ready(Struct, tag=True):
    """Follows `EngineInfo`, once the engine has the vocabulary."""


ToEngine = Start | Command
ToFront = EngineInfo | Ready | Failure | StepResult | Done | Pong | Log
