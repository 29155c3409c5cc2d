"""Finds the loaders that belong together: on each data rank, the n-th one that its process iterates."""

from typing import Any

from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from shardmark.checkpoint.state import Fingerprint
from shardmark.distributed.coordinator import Coordinator
from shardmark.distributed.exchange import CursorExchange
from shardmark.distributed.ranks import DataRank


class Peers:
    """One loader on each data rank. The replicas of a data rank belong to other peers, and never talk."""

    def __init__(self, rank: DataRank) -> None:
        self.rank = rank
        store = rank.group.get_group_store()
        self._store = PrefixStore(_claim_prefix(store, rank), store)
        self._iterations = 0
        self.exchange = CursorExchange(PrefixStore("cursors", self._store), rank)

    def start_iteration(self, plan: Fingerprint, timeout: float) -> Coordinator:
        self._iterations += 1
        store = PrefixStore(f"pass{self._iterations}", self._store)
        coordinator = Coordinator(store, self.rank, timeout, hosts_store=self.rank.group.rank() == 0)
        coordinator.compare_plans(plan)
        return coordinator


def _claim_prefix(store: Any, rank: DataRank) -> str:
    loader = store.add(f"shardmark/loaders/{rank.group.rank()}", 1)
    prefix = f"shardmark/{loader}"
    replicas = rank.group.size() // rank.world_size
    if replicas == 1:
        return prefix
    claims = f"{prefix}/claims/{rank.rank}"
    replica = store.add(claims, 1)
    if replica == replicas:
        store.delete_key(claims)
    return f"{prefix}.{replica}"
