"""Errors whose message is meant for the user: each names its cause and, if it can, the cure."""


class SurefootError(Exception):
    """A failure that is reported as one clear line, without a traceback."""


class ConfigError(SurefootError, ValueError):
    """The engine cannot start with these settings."""


class NoRoom(ConfigError):
    """The cluster lacks the resources for the ranks. It may have them later."""


class CheckpointError(SurefootError):
    """A model's files are missing, damaged or of a kind that is not supported."""


class InvalidRequest(SurefootError, ValueError):
    """A request that can never be served. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLong(InvalidRequest):
    """The prompt does not fit the context. Agents shorten their history when they see this."""


class RequestFailed(SurefootError):
    """A request was accepted but could not be finished. Other requests are unharmed."""


class Overloaded(SurefootError):
    """The queue is full. The same request may succeed later."""


class EngineUnavailable(SurefootError):
    """The engine is closed, or could not be started again."""


class DeviceFault(EngineUnavailable):
    """The GPU has reported an error. Only a new process can use it again."""


class RankLost(EngineUnavailable):
    """A rank has died, hung or failed. Its whole group has to be replaced."""
