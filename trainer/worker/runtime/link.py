"""The worker's end of the line to its supervisor."""

import queue
import threading
import time
from collections.abc import Callable
from typing import assert_never

from trainer.contracts.channel import Channel
from trainer.contracts.messages import (
    PULSE_SECONDS,
    Command,
    Keep,
    Load,
    Phase,
    Pulse,
    RankReply,
    RunBenchmark,
    Save,
    Stop,
    Tick,
    Train,
    Warned,
)
from trainer.files import ignore

Order = RunBenchmark | Load | Train | Keep  # the commands that are carried out in turn


class Stopped(BaseException):
    """Leave at this safe point. Not an `Exception`, so that no handler of ordinary faults takes it for one."""


class Link:
    """Sends replies from any thread, and sorts the commands that arrive into a queue and two flags."""

    def __init__(self, channel: Channel[RankReply, Command], rank: int = 0, ranks: int = 1) -> None:
        self._channel, self.rank, self.ranks = channel, rank, ranks
        self.waiting = False  # for other ranks
        self.commands: queue.Queue[Order] = queue.Queue()
        self.save_wanted = threading.Event()
        self.stop = threading.Event()
        self.on_stop_overdue: Callable[[], None] = ignore  # called on a thread of its own

    def listen(self, on_gone: Callable[[], None]) -> None:
        def read() -> None:
            for command in self._channel:
                self._receive(command)
            on_gone()

        def pulse() -> None:
            while self.ranks > 1:
                self.send(Pulse(self.waiting))
                time.sleep(PULSE_SECONDS)

        for work in (read, pulse):
            threading.Thread(target=work, daemon=True).start()

    def _receive(self, command: Command) -> None:
        match command:
            case Save():
                self.save_wanted.set()
            case Stop():
                self.stop.set()
                threading.Timer(command.wait_seconds, lambda: self.on_stop_overdue()).start()
            case RunBenchmark() | Load() | Train() | Keep():
                self.commands.put(command)
            case _:
                assert_never(command)

    def forget_job(self) -> None:
        self.on_stop_overdue = ignore

    def send(self, reply: RankReply) -> None:
        self._channel.send(reply)

    def phase(self, name: str) -> None:
        self.send(Phase(name))

    def tick(self, warming: bool = False) -> None:
        """Report progress. `warming` announces work, such as a new shape, that may take unusually long."""
        self.send(Tick(warming))

    def safe_point(self, warming: bool = False) -> None:
        """Report progress at a point where the worker may also stop. Other ranks stop only between steps."""
        if self.stop.is_set() and self.rank == 0:
            raise Stopped
        self.tick(warming)

    def warn(self, code: str, message: str) -> None:
        self.send(Warned(code, message))
