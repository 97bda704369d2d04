"""Token ids in a request for embeddings, which may be in OpenAI's vocabulary, not the model's.

LangChain's `OpenAIEmbeddings` sends such ids by default. Taken for the model's own, they would give
vectors that look right and mean nothing.
"""

import base64
from pathlib import Path

from surefoot.core.errors import ConfigError, InvalidRequest
from surefoot.frontend.text.tokenizer import Tokenizer
from surefoot.system.textfiles import read_text


class ClientIds:
    def __init__(self, tokenizer: Tokenizer, tiktoken_file: str | None) -> None:
        self._tokens = read_tiktoken(tiktoken_file) if tiktoken_file else None
        self._added = set(tokenizer.encode(""))  # What the model's tokenizer adds to any text.

    def read(self, ids: list[int]) -> str | list[int]:
        """The text that the ids spell in the client's vocabulary, or else the model's own ids."""
        if self._tokens is not None:
            try:
                # A client that cuts a text into pieces may cut through a character.
                return b"".join([self._tokens[id] for id in ids]).decode(errors="replace")
            except KeyError as error:
                message = f"`input` holds the token id {error}, which --tiktoken-file lacks."
                raise InvalidRequest(message, "input") from None
        if ids and self._added and self._added.isdisjoint([ids[0], ids[-1]]):
            raise InvalidRequest(
                "`input` holds token ids without this model's special tokens, so they seem to be "
                "from another tokenizer. For LangChain, set check_embedding_ctx_length=False, or "
                "start the server with --tiktoken-file. If they are the model's own ids, set "
                "add_special_tokens to false.",
                "input",
            )
        return ids


def read_tiktoken(name: str) -> dict[int, bytes]:
    """Each line holds a token's bytes in base64, and its id."""
    lines = filter(None, map(str.split, read_text(Path(name).expanduser()).splitlines()))
    try:
        if tokens := {int(id): base64.b64decode(token, validate=True) for token, id in lines}:
            return tokens
    except ValueError:
        pass
    raise ConfigError(f"{name} is not a vocabulary of tiktoken, such as cl100k_base.tiktoken.")
