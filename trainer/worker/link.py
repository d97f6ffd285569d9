"""The worker's end of the line to its supervisor."""

import queue
import threading
from collections.abc import Callable
from typing import Any

from trainer.protocol import Channel, Message


class Stopped(BaseException):
    """Leave at this safe point. Not an `Exception`, so that no handler of ordinary faults takes it for one."""


class Link:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.commands: queue.Queue[Message] = queue.Queue()
        self.stop = threading.Event()

    def listen(self, on_gone: Callable[[], None]) -> None:
        def read() -> None:
            for message in self._channel:
                if message["kind"] == "stop":
                    self.stop.set()
                else:
                    self.commands.put(message)
            on_gone()

        threading.Thread(target=read, daemon=True).start()

    def send(self, kind: str, **fields: Any) -> None:
        self._channel.send(kind, **fields)

    def phase(self, name: str) -> None:
        self.send("phase", name=name)

    def tick(self, warming: bool = False) -> None:
        """Report progress. `warming` announces work, such as a new shape, that may take unusually long."""
        self.send("tick", warming=warming)

    def safe_point(self, warming: bool = False) -> None:
        """Report progress at a point where the worker may also stop."""
        if self.stop.is_set():
            raise Stopped
        self.tick(warming)

    def warn(self, code: str, message: str) -> None:
        self.send("warning", code=code, message=message)
