"""Carries out the supervisor's commands: `bench`, then `load`, then `train`."""

from dataclasses import asdict

from trainer.worker.bench import benchmark
from trainer.worker.device import choose_device
from trainer.worker.link import Link
from trainer.worker.session import Session


def serve(link: Link, cores: int) -> None:
    while (command := link.commands.get())["kind"] == "bench":
        device = choose_device(command["device"], command["precision"])
        link.send("bench", report=asdict(benchmark(device, cores, command["scratch"])))

    def between_steps() -> None:
        while not link.commands.empty():
            link.tick(warming=True)
            link.send("bench", report=asdict(benchmark(device, cores, link.commands.get()["scratch"])))

    session = Session(command["spec"], device, link)
    link.send("loaded")
    command = link.commands.get()
    session.train(command["checkpoint"], between_steps, command["wary"])
    link.send("done", files=[str(path) for path in session.export()])
