"""`python -m trainer.worker.programs.use LINE`: carry out the one request that comes on the socket LINE."""

import os
import socket
import sys
from typing import Any

from trainer.contracts.channel import Channel
from trainer.contracts.messages import Failed
from trainer.contracts.use import Caption, Generate, Request
from trainer.worker.runtime.environment import tune_process
from trainer.worker.runtime.faults import classify
from trainer.worker.runtime.imports import import_quickly
from trainer.worker.runtime.lifetime import die_with_parent
from trainer.worker.runtime.link import Link


def carry_out(request: Request, link: Link) -> None:
    if isinstance(request, Generate):
        link.send(import_quickly("trainer.worker.use.generate").generate(request, link))
    elif isinstance(request, Caption):
        import_quickly("trainer.worker.programs.caption").caption(request, link)
    else:
        link.send(import_quickly("trainer.worker.use.merge").merge(request, link))


if __name__ == "__main__":
    die_with_parent()
    tune_process()
    channel = Channel[Any, Any](socket.socket(fileno=int(sys.argv[1])), Request)
    try:
        carry_out(next(iter(channel)), Link(channel))
    except Exception as error:
        fault = classify(error)
        channel.send(Failed(fault.code, fault.message))
    os._exit(0)  # no thread of a download may keep it alive
