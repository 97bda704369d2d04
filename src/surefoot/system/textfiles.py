"""Reads text files as people save them: with a byte-order mark, and with any line ending."""

from pathlib import Path

import webencodings

from surefoot.core.errors import ConfigError

_CURE = "Save the file as UTF-8, or unpack it if it is compressed."


def read_text(path: Path, errors: str = "strict") -> str:
    """The text of a file in UTF-8, or in UTF-16 with a byte-order mark. Lines end in "\\n".

    `errors` is as in `bytes.decode`.
    """
    try:
        text: str = webencodings.decode(path.read_bytes(), "utf-8", errors)[0]
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}, is not UTF-8. {_CURE}") from None
    if "\0" in text:  # As in an archive, in UTF-32, or in UTF-16 without its mark.
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigError(f"{path}, line {line}, has a NUL character, so it is not text. {_CURE}")
    return text.replace("\r\n", "\n").replace("\r", "\n")
