"""Runs the program that uses an adapter or a captioner, and ends it if it hangs."""

import queue
import socket
from collections.abc import Callable, Generator
from contextlib import closing

from trainer.contracts.channel import Channel
from trainer.contracts.messages import Downloaded, Exported, Failed, Phase, Reply, Sampled, Warned
from trainer.contracts.use import Caption, Request
from trainer.errors import JobError
from trainer.files import ignore
from trainer.supervisor.processes.process import Process
from trainer.threads import in_background

IDLE_SECONDS = 300
SILENT_SECONDS = 1500  # for a captioner that computes and says nothing
_DOING = {"download": "Fetching the model", "load": "Loading the model", "sample": "Generating", "export": "Merging"}

OnProgress = Callable[[str], None]


def ask_program(request: Request, on_progress: OnProgress) -> tuple[Sampled | Exported, list[str]]:
    """Its answer and its warnings. Raises `JobError`."""
    warnings, downloaded = list[str](), 0
    with closing(replies_to(request)) as replies:
        while True:
            match reply := next(replies):
                case Sampled() | Exported():
                    return reply, warnings
                case Warned():
                    warnings.append(reply.message)
                case Downloaded():
                    before, downloaded = downloaded, downloaded + reply.bytes
                    if downloaded // 10**9 > before // 10**9:
                        on_progress(f"{downloaded // 10**9} GB have arrived")
                case Phase():
                    on_progress(_DOING[reply.name])


def replies_to(request: Request, on_wait: Callable[[], None] = ignore) -> Generator[Reply, None, None]:
    """Closing it ends the program. `on_wait` is called in each second of silence, and may raise."""
    ours, theirs = socket.socketpair()
    with theirs:
        program = Process(["trainer.worker.programs.use", str(theirs.fileno())], {}, [theirs.fileno()])
    channel, replies = Channel[Request, Reply](ours, Reply), queue.SimpleQueue[Reply | None]()

    def read() -> None:
        try:
            channel.send(request)
            for reply in channel:
                replies.put(reply)
        finally:
            replies.put(None)

    try:
        in_background("Reading the program's replies", read)
        while True:
            reply = _next_reply(program, replies, on_wait, is_unattended=isinstance(request, Caption))
            if isinstance(reply, Failed):
                raise JobError(reply.code, reply.message)
            yield reply
    finally:
        program.kill()
        channel.close()


def _next_reply(
    program: Process, replies: "queue.SimpleQueue[Reply | None]", on_wait: Callable[[], None], is_unattended: bool
) -> Reply:
    period, silent, looked_at = min(IDLE_SECONDS, 1), 0, 0
    while True:
        try:
            reply = replies.get(timeout=period)
        except queue.Empty:
            on_wait()
            silent += period
            if is_unattended and silent > SILENT_SECONDS:
                raise JobError("stalled", f"The worker has said nothing for {SILENT_SECONDS} s") from None
            if silent - looked_at >= IDLE_SECONDS:
                if not program.was_busy():
                    raise JobError("stalled", f"The worker has done nothing for {IDLE_SECONDS} s") from None
                looked_at = silent
            continue
        if reply is None:
            raise program.death()
        return reply
