"""The loaders that belong together: those that the data ranks start at the same time."""

from typing import Any

from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from shardmark.checkpoint.state import Fingerprint
from shardmark.compat import store_of
from shardmark.distributed.coordinator import Coordinator
from shardmark.distributed.exchange import CursorExchange
from shardmark.distributed.ranks import DataRank
from shardmark.distributed.rendezvous import meet, new_name


class Peers:
    """One loader on each data rank. The replicas of a data rank belong to other peers, and never talk."""

    def __init__(self, rank: DataRank) -> None:
        self.rank = rank
        store = store_of(rank.group)
        self._store = PrefixStore(f"shardmark/{rank.world_size}/{_replica(store, rank)}", store)
        self._loader = new_name()
        self.exchange: CursorExchange | None = None

    def start_iteration(self, plan: Fingerprint, timeout: float) -> Coordinator:
        meeting = meet(self._store, self.rank, self._loader, timeout)
        if self.exchange is None or meeting.loader != self._loader:
            self._loader = meeting.loader
            self.exchange = CursorExchange(PrefixStore(meeting.loader, self._store), self.rank)
        store = PrefixStore(meeting.name, self._store)
        coordinator = Coordinator(store, self.rank, timeout, hosts_store=self.rank.group.rank() == 0)
        coordinator.keys.owned.update(meeting.keys_of(self.rank.rank))
        coordinator.compare_plans(plan)
        return coordinator

    def gather(self, value: Any, purpose: str, timeout: float) -> list[Any]:
        """Each rank's plain value. All ranks must call it, within an iteration or outside one."""
        coordinator = self.start_iteration({"": [f"come {purpose}"]}, timeout)
        values = coordinator.poll("values", {self.rank.rank: value}, purpose)
        coordinator.close(finished=True)
        return [values[rank] for rank in sorted(values)]


def _replica(store: Any, rank: DataRank) -> int:
    """Which of its data rank's processes this is. It is claimed once, and holds after a restart."""
    replicas = rank.group.size() // rank.world_size
    if replicas == 1:
        return 0
    prefix = f"shardmark/replicas/{rank.group.size()}/{rank.world_size}/{rank.rank}"
    own = f"{prefix}/{rank.group.rank()}"
    if not store.check([own]):
        store.set(own, str((store.add(prefix, 1) - 1) % replicas))
    return int(store.get(own))
