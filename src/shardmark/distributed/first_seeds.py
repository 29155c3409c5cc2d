"""Passes the seeds of a job's first process to processes that its loaders never talk to.

Replicas of a data rank must get the same batches, although programs often seed them differently. And ``peek`` involves
no other rank. No process here relies on another to take part, since a pipeline's inner stages have no loader.
"""

import json
from collections import Counter
from typing import Any

import torch.distributed as dist

from shardmark.compat import has_store, store_of
from shardmark.distributed.waiting import polls

_LATEST = "shardmark/latest seed"
_PATIENCE_SECONDS = 120
_asked: Counter[int] = Counter()  # by the number of data ranks, how many loaders have asked in this process


def count_processes() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def can_be_reached() -> bool:
    """Whether there are other processes, and a store that all share."""
    return count_processes() > 1 and has_store(dist.group.WORLD)


def is_first_process() -> bool:
    return count_processes() == 1 or not dist.get_rank()


def announce_seed(seed: int) -> None:
    """The first process leaves the seed that a loader would take now."""
    if can_be_reached() and is_first_process():
        store_of(dist.group.WORLD).set(_LATEST, str(seed))


def announced_seed(seconds: float) -> int | None:
    store = store_of(dist.group.WORLD)
    return int(store.get(_LATEST)) if _appears(store, _LATEST, seconds) else None


def of_first_process(own: Any, without_it: Any, world_size: int) -> Any:
    """The first process's plain value for its loader of the same number. All get one answer, even if it is late."""
    _asked[world_size] += 1
    store, key = store_of(dist.group.WORLD), f"shardmark/seeds/{world_size}/{_asked[world_size]}"
    if dist.get_rank():
        _appears(store, key, _PATIENCE_SECONDS)
    return json.loads(store.compare_set(key, "", json.dumps(without_it if dist.get_rank() else own)))


def _appears(store: Any, key: str, seconds: float) -> bool:
    waits = polls()
    while not store.check([key]):
        if next(waits) >= seconds:
            return False
    return True
