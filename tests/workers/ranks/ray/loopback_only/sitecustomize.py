"""Stops every Python process that loads it from reaching beyond loopback, and records the tries."""

import os
import socket
import sys
from pathlib import Path

_FOLDER = Path(os.environ["LOOPBACK_ONLY"])
_LOCAL = {None, "", "localhost", "127.0.0.1", "::1", socket.gethostname()}


def _refuse_other_hosts(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in _LOCAL:
        (_FOLDER / f"refused {host}").touch()
        raise ConnectionRefusedError(host)


sys.addaudithook(_refuse_other_hosts)
(_FOLDER / f"watching {os.getpid()}").touch()
