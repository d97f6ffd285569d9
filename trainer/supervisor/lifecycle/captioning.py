"""Has `data.autocaption` write the captions that the store lacks, before the worker is given the data."""

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import replace

from trainer.contracts.messages import Sampled, Warned, WorkerSpec
from trainer.contracts.use import Caption
from trainer.datasets.autocaption import uncaptioned, with_words
from trainer.datasets.findings import Sample, naming
from trainer.errors import JobError
from trainer.job.captions import BATCH, Batch, StoredCaptions
from trainer.supervisor.lifecycle.inbox import Inbox
from trainer.supervisor.lifecycle.invocation import Invocation
from trainer.supervisor.transfer.captioner import find_captioner
from trainer.supervisor.use.program import replies_to

FOLLOWER_SECONDS = 2.0  # between its looks at the store


def with_captions(run: Invocation, inbox: Inbox, spec: WorkerSpec, is_owner: bool = True) -> WorkerSpec:
    """The spec, with a dataset in which every sample has its caption. Followers wait for the owner's."""
    dataset = run.job_identity.inputs.dataset
    if not (run.recipe.data.autocaption and dataset and (samples := uncaptioned(dataset))):
        return spec
    hashes, stored = list(samples), StoredCaptions(run.job, run.frozen.dataset, run.recipe.data)
    missing = dict(enumerate(hashes[start : start + BATCH] for start in range(0, len(hashes), BATCH)))
    captions: dict[str, str] = {}

    def take(batches: Mapping[int, Batch]) -> None:
        for number, batch in batches.items():
            captions.update({sha256: batch[sha256][1] for sha256 in missing.pop(number)})

    inbox.enter("download", on_store=True)
    take(stored.read(missing))
    while missing and not is_owner:
        inbox.enter("wait", on_store=True)  # the owner's heartbeat tells whether it lives
        run.job.clock.sleep(FOLLOWER_SECONDS)
        take(stored.read(missing))
    if missing:
        inbox.wait_for_claim()
        take(stored.read(missing))  # the holder may have gone on meanwhile
    if missing:
        wanted = {sha256: samples[sha256] for batch in missing.values() for sha256 in batch}
        with closing(_write(run, inbox, spec, wanted)) as written:
            for number, batch in list(missing.items()):
                take({number: stored.settle(number, {key: (samples[key].name, next(written)) for key in batch})})
    if is_owner and (silent := [samples[sha256].name for sha256 in hashes if not captions[sha256]]):
        inbox.warn("input", naming("Images of which data.autocaption said nothing", silent))
    return replace(spec, dataset=str(with_words(dataset, captions, run.folder / "captioned").folder))


def _write(run: Invocation, inbox: Inbox, spec: WorkerSpec, wanted: Mapping[str, Sample]) -> Generator[str, None, None]:
    """Each caption in turn. The watchdog sees only the worker, so `replies_to` watches this process instead."""
    data = run.recipe.data
    assert data.autocaption
    model = find_captioner(data.autocaption, run.folder / "captioner")
    request = Caption(model.place, data.autocaption_prompt, spec.dataset, list(wanted), spec.device)
    inbox.enter("cache", on_store=True)
    with closing(replies_to(request, inbox.check)) as replies:
        try:
            for reply in replies:
                inbox.uploaded(0)
                match reply:
                    case Sampled():
                        yield reply.text or ""
                    case Warned():
                        inbox.warn(reply.code, reply.message)
        except JobError as error:  # it must not be taken for a fault of the model that trains
            raise JobError(error.code, f"While captioning: {error.message}") from None
