"""The step loop."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from trainer.worker.link import Link, Stopped
from trainer.worker.saver import Saver
from trainer.worker.state import State
from trainer.worker.stepper import Stepper


class Observer(NamedTuple):
    """Looks at the model before the first step, after the last and at an interval, and changes nothing."""

    phase: str
    every_steps: int | None
    observe: Callable[[int], None]

    def is_due(self, step: int, total_steps: int) -> bool:
        return step in (0, total_steps) or bool(self.every_steps and step % self.every_steps == 0)


def train(
    state: State,
    total_steps: int,
    stepper: Stepper,
    saver: Saver,
    observers: Sequence[Observer],
    between_steps: Callable[[], None],
    link: Link,
) -> None:
    link.phase("train")
    try:
        while True:
            for observer in observers:
                if observer.is_due(state.step, total_steps):
                    saver.save(state)  # first, so that nothing is lost if the observer takes the process down
                    link.phase(observer.phase)
                    observer.observe(state.step)
                    link.phase("train")
            if state.step == total_steps:
                break
            between_steps()
            if link.stop.is_set():
                raise Stopped
            link.send("step", **stepper.step(total_steps))
            if saver.is_due(state.step) and not state.bad_steps:
                saver.save(state)
    except Stopped:
        saver.save(state)
        saver.flush()
        raise
    saver.save(state)
    saver.flush()
