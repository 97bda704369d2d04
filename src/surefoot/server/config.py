"""The server's config. options/table.py gives each field its flag, its help and its limits.

`--help` reads this module, so it imports nothing heavy.
"""

from typing import Any

from msgspec import Struct

# Never to be logged or served. A URL can hold a password.
SECRET_FIELDS = ("api_keys", "admin_api_keys", "ssl_keyfile_password", "otlp_traces_endpoint")


class ServerConfig(Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: int = 8000  # 0 takes any free port.
    uds: str | None = None  # A Unix socket's path, which replaces the host and the port.
    root_path: str | None = None  # The path prefix under which a proxy serves this server.
    served_model_names: tuple[str, ...] = ()  # Replies carry the first. Default: the model's name.
    api_keys: tuple[str, ...] = ()  # Any one of them opens the server. Default: no key is needed.
    admin_api_keys: tuple[str, ...] = ()  # Only these may change the model, if there are any.
    allowed_origins: tuple[str, ...] = ()  # Web origins that may call the server, or "*".
    allow_runtime_lora_updating: bool = False

    ssl_keyfile: str | None = None
    ssl_keyfile_password: str | None = None
    ssl_certfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0  # Clients' certificates, as in `ssl`: 0 unused, 1 optional, 2 required.
    ssl_ciphers: str | None = None  # OpenSSL's cipher list, for TLS 1.2.

    default_chat_template_kwargs: dict[str, Any] = {}
    tool_call_parser: str | None = None  # Default: chosen from the chat template.
    reasoning_parser: str | None = None
    constrain_tool_calls: bool = True  # With tool_choice auto, an opened call follows its schema.

    tiktoken_file: str | None = None  # The vocabulary of token ids in requests for embeddings.
    max_body_bytes: int = 32 * 2**20

    stream_interval: int = 1  # A stream's chunks hold at least this many tokens.
    incremental_streaming_output: bool = False  # /generate streams deltas, not the text so far.
    return_tokens_as_token_ids: bool = False  # The default of the request field of this name.

    shutdown_timeout: float = 25.0  # How long open requests may go on after SIGTERM.
    keep_alive_timeout: int = 120  # Longer than a gateway's, so that the gateway closes first.
    access_log: bool = True  # A line per request, with neither its query nor its body.
    otlp_traces_endpoint: str | None = None  # Where OpenTelemetry spans are sent.

    def keys_for(self, admin: bool) -> tuple[str, ...]:
        """The keys that open a route. If there are none, it needs none."""
        if admin:
            return self.admin_api_keys or self.api_keys
        return self.api_keys and self.api_keys + self.admin_api_keys
