"""preloaded.py MODEL: gunicorn loads the model and forks four workers, serves some requests, and stops."""

from __future__ import annotations

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
from gunicorn.app.base import BaseApplication  # type: ignore[import-untyped]

_WORKERS, _REQUESTS, _SOCKET = 4, 100, "service.sock"


class Service(BaseApplication):  # type: ignore[misc]
    def load_config(self) -> None:
        settings = {"bind": f"unix:{_SOCKET}", "workers": _WORKERS, "preload_app": True}
        for name, value in {**settings, "control_socket_disable": True, "when_ready": _start_client}.items():
            self.cfg.set(name, value)

    def load(self) -> Callable[..., list[bytes]]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # A pool's threads do not survive a fork.
        session = onnxruntime.InferenceSession(sys.argv[1], options)
        feeds = {given.name: np.ones((1, 32), np.int64) for given in session.get_inputs()}

        def answer(_: object, start_response: Callable[..., object]) -> list[bytes]:
            session.run(None, feeds)
            start_response("200 OK", [])
            return [b"done"]

        return answer


def _start_client(_: Any) -> None:
    """Sends the requests from a thread of the master, and then stops the service."""

    def send() -> None:
        for _ in range(_REQUESTS // _WORKERS):
            connections = [socket.socket(socket.AF_UNIX) for _ in range(_WORKERS)]
            for connection in connections:
                connection.connect(_SOCKET)
                connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
            for connection in connections:
                with connection, connection.makefile("rb") as reply:
                    if b"200" not in reply.readline():
                        os._exit(2)
        os.kill(os.getpid(), signal.SIGTERM)

    # The workers are forked after this hook has returned, and should not inherit the client's sockets.
    threading.Timer(2, send).start()


if __name__ == "__main__":
    Service().run()
