"""The loop that runs `decide` on one node. It observes, decides and acts, and leaves all waiting to other threads."""

import secrets
import shutil
from abc import ABC, abstractmethod
from math import inf

from trainer.clock import SYSTEM
from trainer.contracts.messages import Benchmarked, Exported, Loaded, Message, Save, Started, Stop, Warned
from trainer.errors import JobError
from trainer.supervisor.lifecycle import observations as seen
from trainer.supervisor.lifecycle.deadlines import interrupted
from trainer.supervisor.lifecycle.decide import AT_WORK, decide
from trainer.supervisor.lifecycle.inbox import Inbox
from trainer.supervisor.lifecycle.invocation import Invocation
from trainer.supervisor.lifecycle.observations import Action, Observation
from trainer.supervisor.lifecycle.states import Stage, State, Terms
from trainer.supervisor.monitor.attempt_monitor import AttemptMonitor
from trainer.supervisor.monitor.gate import Gate
from trainer.supervisor.monitor.room import RoomCheck
from trainer.supervisor.processes.ranks import Ranks, Workers

LOOK_SECONDS = 0.1
OVERSLEPT_SECONDS = 1.0  # a longer gap between two looks means that this process stood still
READ_AFTER_EXIT_SECONDS = 2.0  # after a worker's exit, for its socket to be read to the end
_OF_THE_WORKER = (Message, seen.Faulted)


class Supervision(ABC):
    """What the owner of an attempt and its followers have in common. Only the loop's thread changes its fields."""

    def __init__(self, run: Invocation, began: float, is_owner: bool) -> None:
        recipe = run.recipe
        self._run, self._inbox, self._monitor = run, Inbox(), AttemptMonitor(recipe.heartbeat, began)
        self._state = State(Terms(recipe.limits, recipe.checkpoint, run.began, began, is_owner))
        self._gate = Gate(
            run.quick_job.store, recipe.host, lambda: self._inbox.wait_for_claim().refusals, self._inbox.warn
        )
        self._room = RoomCheck(run, self._gate.refuse, self._inbox.warn)
        self._folder = run.folder / f"attempt-{secrets.token_hex(4)}"
        self._folder.mkdir()
        self._worker: Workers | None = None
        self._held: list[Observation] = []
        self._looked_at, self._worker_exited_at = SYSTEM.now(), inf
        self._has_seen_stop = self._has_killed = False

    def close(self) -> None:
        self._inbox.close()
        self._kill_worker()
        shutil.rmtree(self._folder, ignore_errors=True)  # what is left goes with the run's folder

    @abstractmethod
    def _prepare(self, worker: Workers) -> None:
        """Leads the worker to its first step. This runs on a thread of its own, and may block."""

    @abstractmethod
    def _note(self, observation: Observation) -> None:
        """Hears each observation before `decide` does."""

    @abstractmethod
    def _perform(self, action: seen.OwnerAction | seen.ReportToOwner | Warned) -> None: ...

    @abstractmethod
    def _keep_time(self, now: float) -> None:
        """Does the periodic work."""

    @abstractmethod
    def _is_waiting_for_others(self) -> bool:
        """Whether another node holds up the worker. That node says so itself if it hangs."""

    def _declare_stall(self, error: JobError) -> None:
        assert self._worker
        self._worker.dump_stacks()
        self._observe(seen.Faulted(error))

    def _run_until(self, goal: Stage) -> None:
        while self._state.stage not in (goal, Stage.ENDED):
            observation = self._inbox.take(self._looked_at + LOOK_SECONDS - SYSTEM.now())
            try:
                self._observe(observation)
                if self._state.stage not in (goal, Stage.ENDED) and SYSTEM.now() >= self._looked_at + LOOK_SECONDS:
                    self._look(SYSTEM.now())
            except Exception as cause:  # such as a full disk as the worker starts; the attempt still gets its ending
                self._state, _ = decide(self._state, seen.Aborted(cause), SYSTEM.now())

    def _observe(self, observation: Observation) -> None:
        """What a worker has trained before the claim is held back, and counts only if the claim is won."""
        if self._state.stage in AT_WORK:
            self._monitor.note(observation)
        elif isinstance(observation, seen.UploadMoved):
            self._monitor.watchdog.tick()
        is_from_training = isinstance(observation, Started) or (self._held and isinstance(observation, _OF_THE_WORKER))
        if is_from_training and self._state.stage == Stage.WAITING:
            self._held.append(observation)
            return
        self._decide(observation)
        if isinstance(observation, seen.Admitted):
            held, self._held = self._held, []
            for earlier in held:
                self._decide(earlier)

    def _decide(self, observation: Observation) -> None:
        was_at_work = self._state.stage in AT_WORK
        if isinstance(observation, Benchmarked | Loaded) and self._state.stage in (Stage.WAITING, Stage.PREPARING):
            self._inbox.answer(observation)
        self._note(observation)
        self._state, actions = decide(self._state, observation, SYSTEM.now())
        if isinstance(observation, seen.Admitted):
            self._inbox.admit(observation.claim)
        if was_at_work and self._state.stage in (Stage.SAVING, Stage.DELIVERING):
            self._monitor.enter("upload", on_store=True)
        for action in actions:
            self._act(action)

    def _act(self, action: Action) -> None:
        match action:
            case seen.StartWorker():
                self._start_worker()
            case seen.KillWorker():
                self._kill_worker()
            case Save() | Stop():
                assert self._worker
                self._worker.send(action)
            case _:
                self._perform(action)

    def _look(self, now: float) -> None:
        """Observes what nobody reports: a stop, a worker's silent exit, a hang."""
        if now - self._looked_at > OVERSLEPT_SECONDS:
            self._monitor.watchdog.discount_silence(now - self._looked_at)
        self._looked_at = now
        if self._run.stop.is_set() and not self._has_seen_stop:
            self._has_seen_stop = True
            self._observe(seen.StopRequested(interrupted(), self._run.recipe.limits.grace_seconds))
        if self._worker and self._state.stage in AT_WORK and not self._has_killed:
            self._watch_worker(self._worker, now)
        if self._state.stage != Stage.ENDED:
            self._keep_time(now)

    def _watch_worker(self, worker: Workers, now: float) -> None:
        watchdog = self._monitor.watchdog
        if worker.has_exited():  # something that it started may be holding its socket open
            self._worker_exited_at = min(self._worker_exited_at, now)
            if now - self._worker_exited_at > READ_AFTER_EXIT_SECONDS:
                self._inbox.post(seen.Faulted(worker.death()))
            return
        if watchdog.warming and worker.was_busy():
            watchdog.saw_activity()
        if watchdog.is_on_store and self._state.unreachable_since is not None:
            watchdog.discount_silence(inf)
        if watchdog.stalled and self._is_waiting_for_others():
            watchdog.discount_silence(inf)
        if watchdog.stalled and self._state.stage in (Stage.PREPARING, Stage.TRAINING):
            holdup = f"; {worker.holdup()}" if isinstance(worker, Ranks) else ""
            self._declare_stall(JobError("stalled", watchdog.complaint + holdup))

    def _is_store_in_doubt(self, now: float) -> bool:
        """While it is, the silence of another node proves nothing."""
        asked_at = self._state.store_asked_at
        is_late = asked_at is not None and now - asked_at > self._run.recipe.heartbeat.every_seconds
        return is_late or self._state.store_problem is not None

    def _start_worker(self) -> None:
        run = self._run
        is_alone = run.processes == run.recipe.train.nodes == 1
        self._worker = worker = (
            run.launcher.take(run.recipe) if is_alone else Ranks(run.launcher, run.processes, self._folder)
        )
        self._inbox.background("Reading the worker", lambda: self._read(worker))
        self._inbox.background("Preparing the worker", lambda: self._prepare(worker))

    def _read(self, worker: Workers) -> None:
        for reply in worker:
            self._inbox.post(reply)
            if isinstance(reply, Exported) and not isinstance(worker, Ranks):  # the line may serve another job
                return
        if not self._has_killed:
            self._inbox.post(seen.Faulted(worker.death()))

    def _kill_worker(self) -> None:
        if self._worker and not self._has_killed:
            self._has_killed = True
            self._worker.kill()
