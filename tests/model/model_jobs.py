"""Runs a program on a cluster, through the public API alone, and records what each rank is given."""

import json
from dataclasses import dataclass
from itertools import islice, zip_longest

import torch
import torch.distributed as dist
from model_cases import Cluster
from model_steps import Pack, Tokenize
from support import on_ranks, plain

from shardmark import StatefulDataLoader

OF_A_WHOLE_BATCH = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "use_cache")


@dataclass(frozen=True)
class RankLog:
    batches: list  # each is a list of samples
    padding: int  # of the last step that it took
    has_ended: bool  # whether the loop ran out
    state: str  # as JSON
    stats: dict


@dataclass(frozen=True)
class Job:
    """One life of a training script, from its start until it stops."""

    cluster: Cluster
    drop_last: bool
    ranks: list[RankLog]

    @property
    def has_ended(self):
        return all(rank.has_ended for rank in self.ranks)

    @property
    def padding(self):
        return self.ranks[0].padding

    def steps(self):
        """The samples of each step on all ranks, without the repeats that fill up the last one."""
        batches_by_step = zip_longest(*(rank.batches for rank in self.ranks), fillvalue=[])
        steps = [[sample for batch in batches for sample in batch] for batches in batches_by_step]
        if self.padding:
            del steps[-1][-self.padding :]
        return steps

    def samples(self):
        return [sample for step in self.steps() for sample in step]


def run_job(program, folder, cluster, steps, *, drop_last=False, epoch=0, seed=0, state=None):
    """Take up to so many steps with new objects, from the start of an epoch or from a state."""
    data = program.build(folder)
    is_ragged = bool(program.find(Tokenize)) and not program.find(Pack)

    def run_rank(rank):
        told = {} if cluster.has_group else {"rank": rank, "world_size": cluster.world_size}
        options = {"num_workers": cluster.workers, "drop_last": drop_last, "collate_fn": list if is_ragged else None}
        torch.manual_seed(seed + rank if state is None else 77)
        if state is None and not cluster.has_group and cluster.world_size > 1:
            options["seed"] = seed  # such ranks cannot agree on torch's
        with StatefulDataLoader(data, cluster.batch_size, **options, **told) as loader:
            if state is None:
                loader.set_epoch(epoch)
            else:
                loader.load_state_dict(json.loads(state))
            log = _train(loader, steps)
            if cluster.has_group:
                dist.barrier()  # the other ranks may still need samples from this one
            return log

    if cluster.has_group:
        return Job(cluster, drop_last, on_ranks(cluster.world_size, run_rank))
    return Job(cluster, drop_last, [run_rank(rank) for rank in range(cluster.world_size)])


def _train(loader, steps):
    batches, padding = [], 0
    loop = iter(loader)
    for batch in islice(loop, steps):
        batches.append(as_samples(plain(batch)))
        padding = loader.padding
    return RankLog(batches, padding, len(batches) < steps, json.dumps(loader.state_dict()), loader.stats())


def as_samples(batch):
    """Undo a collation."""
    if isinstance(batch, dict):
        batch = {name: values for name, values in batch.items() if name not in OF_A_WHOLE_BATCH}
        return [dict(zip(batch, values)) for values in zip(*batch.values(), strict=True)]
    return batch


def explanation(program, folder, cluster):
    options = {"num_workers": cluster.workers, "rank": 0, "world_size": cluster.world_size}
    return StatefulDataLoader(program.build(folder), cluster.batch_size, **options).explain()
