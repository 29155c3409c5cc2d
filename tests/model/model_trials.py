"""A trial runs a case twice: once unbroken, and once with its restarts. The checks then look at what it recorded."""

import json
import tempfile
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from model_answer import Answer, plain_answer
from model_cases import Case, Cluster
from model_jobs import Job, run_job
from model_steps import BatchByLength, Mix, Pack, Shuffle, Split
from support import megabyte_of

from shardmark.checkpoint.encoding import parse_state

READER = Cluster(world_size=1, batch_size=16)


@dataclass(frozen=True)
class Trial:
    case: Case
    folder: Path
    answer: Answer
    unbroken: Job  # it never drops the last step, so that all of the order is known
    broken: list[Job]

    @property
    def program(self):
        return self.case.program

    @property
    def lanes(self):
        return parse_state(json.loads(self.unbroken.ranks[0].state)).lanes

    @property
    def is_in_one_process(self):
        return self.case.cluster.world_size == 1 and self.case.cluster.workers <= 1

    @property
    def is_unshuffled(self):
        return not self.program.find(Shuffle, Mix) and not self._has_shuffled_split

    @property
    def _has_shuffled_split(self):
        return any(step.part == "test" for step in self.program.find(Split))

    def large_sources(self):
        sources = [branch.source for branch in self.program.branches]
        return [source for source in sources if source.bytes_on_disk(self.folder) > 64 * self.case.megabyte]

    def on_one_lane(self):
        """The same epoch in one process, with one lane."""
        limit = _sample_limit(self.program, self.answer)
        steps = limit // READER.step_size + 1
        return run_job(
            replace(self.program, lanes=1), self.folder, READER, steps, epoch=self.case.epoch, seed=self.case.seed
        )


@contextmanager
def trial_of(case):
    """The files are there, and the sizes are lowered, until the block ends."""
    sizes = megabyte_of(case.megabyte, reads_ahead=case.drop_last)  # any third of the cases will do
    with tempfile.TemporaryDirectory() as name, sizes, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # slow paths warn, and many cases take one
        folder = Path(name)
        for branch in case.program.branches:
            branch.source.write(folder)
        answer = plain_answer(case.program, folder)
        unbroken = _run_unbroken(case, folder, _sample_limit(case.program, answer))
        yield Trial(case, folder, answer, unbroken, _run_with_restarts(case, folder, unbroken))


def _run_unbroken(case, folder, limit):
    """One rank reads all the samples of the case's cluster, from that cluster's state before its first step.

    Several ranks would not show the order, since any of them may get any samples of a step.
    """
    start = run_job(case.program, folder, replace(case.cluster, has_group=False), 0, epoch=case.epoch, seed=case.seed)
    steps = limit // READER.step_size + 1
    return run_job(case.program, folder, READER, steps, state=start.ranks[0].state)


def _run_with_restarts(case, folder, unbroken):
    total = len(unbroken.samples())
    jobs, cluster, state, delivered = [], case.cluster, None, 0
    for restart in [*case.restarts, None]:
        left = total - delivered
        if restart is None:  # the last job tries to go beyond the end
            steps = left // cluster.step_size + (2 if unbroken.has_ended else 0)
        elif restart.after == 1 and unbroken.has_ended and not case.drop_last:  # it stops at a last step that is short
            steps = -(-left // cluster.step_size)
        else:
            steps = max(0, int(restart.after * total) - delivered) // cluster.step_size
        options = {"drop_last": case.drop_last, "epoch": case.epoch, "seed": case.seed, "state": state}
        job = run_job(case.program, folder, cluster, steps, **options)
        jobs.append(job)
        if restart:
            delivered += len(job.samples())
            state = job.ranks[restart.saving_rank % cluster.world_size].state
            cluster = restart.cluster
    return jobs


def _sample_limit(program, answer):
    """An endless run goes well into its second pass. A finite one that goes far beyond its end is stopped."""
    samples = max(len(answer.allowed), answer.count[1] if answer.count else 0)
    if packs := program.find(Pack):
        tokens_a_row = sum(len(row["input_ids"]) for row in answer.allowed) / max(1, len(answer.allowed))
        samples *= tokens_a_row / packs[0].seq_len
    if program.is_endless:
        return int(samples * (0.5 if program.find(BatchByLength) else 1.7)) + 20
    return int(samples * 3) + 200
