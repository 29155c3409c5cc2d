"""Names the conditions that a trial has reached, so that the draws cannot quietly become too tame."""

import json
from collections import Counter
from itertools import pairwise

import model_steps as steps
from model_checks import rows_in, tokens_in
from model_files import EOS, FORMATS

from shardmark.checkpoint.encoding import parse_state

STAGES = [kind.__name__ for kind in steps.Step.__subclasses__()]
CONDITIONS = [
    "small source",
    "large source",
    "empty file",
    "resume with dry lanes",
    "resume in a second pass",
    "resume on another world size",
    "resume with another batch size",
    "endless",
    "drop_last",
    "workers",
    "process group",
    "bare chain",
    "mix by samples",
    "mix by tokens",
    "pack concat",
    "pack whole",
    *FORMATS,
    *STAGES,
]


def conditions_reached(trial):
    program, case = trial.program, trial.case
    sources = [branch.source for branch in program.branches]
    large = trial.large_sources()
    restarts = list(_restarts_under_way(trial))
    is_reached = {
        "small source": any(source not in large and source.format != "generator" for source in sources),
        "large source": bool(large),
        "empty file": any(file.rows == 0 for source in sources for file in source.files),
        "resume with dry lanes": any(_has_dry_lanes(old) for old, new in pairwise(trial.broken) if new.samples()),
        "resume in a second pass": any(_is_in_second_pass(trial, position) for position, _, _ in restarts),
        "resume on another world size": any(old.world_size != new.world_size for _, old, new in restarts),
        "resume with another batch size": any(old.batch_size != new.batch_size for _, old, new in restarts),
        "endless": program.is_endless,
        "drop_last": case.drop_last,
        "workers": any(job.cluster.workers and job.samples() for job in trial.broken),
        "process group": any(job.cluster.has_group and job.samples() for job in trial.broken),
        "bare chain": not (program.lanes or program.find(steps.Mix) or program.find_in_recipes(steps.Step)),
    }
    return {
        *(name for name, holds in is_reached.items() if holds),
        *(source.format for source in sources),
        *(type(step).__name__ for step in program.find(steps.Step)),
        *(f"mix by {step.by}" for step in program.find(steps.Mix)),
        *(f"pack {step.mode}" for step in program.find(steps.Pack)),
    }


def _restarts_under_way(trial):
    """The position, the old cluster and the new one, for each restart after the first sample and before the last."""
    position = 0
    for old, new in pairwise(trial.broken):
        position += len(old.samples())
        if position and new.samples():
            yield position, old.cluster, new.cluster


def _has_dry_lanes(job):
    return bool(parse_state(json.loads(job.ranks[0].state)).ends)


def _is_in_second_pass(trial, position):
    """Whether some token has come twice by then."""
    rows = rows_in(trial, trial.unbroken.samples()[:position])
    counts = Counter(token for row in rows for token in tokens_in(row) if token > EOS)
    return max(counts.values(), default=0) > 1
