"""How the ranks meet when their loops start. Rank 0 opens a meeting under a random name, and the others join it.

A store may outlive the job's processes, as torchrun's does. Nothing that dead processes left in it can be taken for
news: all later keys lie under the meeting's name, and rank 0 withdraws the invitation before it lets them go on.
"""

import json
import secrets
from typing import Any, NamedTuple

from shardmark.distributed.ranks import DataRank
from shardmark.distributed.waiting import polls, timed_out

_INVITATION = "invitation"
_PURPOSE = "to start its loop over this loader; one that only some ranks use needs rank=0, world_size=1"


class Meeting(NamedTuple):
    name: str
    loader: str  # rank 0's name for its loader, which is the same in all its loops

    def keys_of(self, rank: int) -> list[str]:
        """Those that a rank has used, under the meeting's name."""
        return [f"joined/{rank}", "joined", "complete"]


def new_name() -> str:
    return secrets.token_hex(8)


def meet(store: Any, rank: DataRank, loader: str, timeout: float) -> Meeting:
    return _join(store, rank, timeout) if rank.rank else _host(store, rank, Meeting(new_name(), loader), timeout)


def _host(store: Any, rank: DataRank, meeting: Meeting, timeout: float) -> Meeting:
    store.set(_INVITATION, json.dumps(meeting))
    try:
        for waited in polls():
            if store.add(f"{meeting.name}/joined", 0) == rank.world_size - 1:
                break
            if waited > timeout:
                raise timed_out(0, timeout, _absent(store, meeting, rank), _PURPOSE)
    finally:
        store.delete_key(_INVITATION)
    store.set(f"{meeting.name}/complete", "")
    return meeting


def _join(store: Any, rank: DataRank, timeout: float) -> Meeting:
    meeting, waits = None, polls()
    while not (meeting and store.check([f"{meeting.name}/complete"])):
        # This reads without waiting, and without a gap in which rank 0 could delete the key.
        invitation = store.compare_set(_INVITATION, "[]", "[]")
        if (offered := json.loads(invitation)) and Meeting(*offered) != meeting:
            meeting = Meeting(*offered)
            if store.add(f"{meeting.name}/joined/{rank.rank}", 1) == 1:
                store.add(f"{meeting.name}/joined", 1)
        if next(waits) > timeout:
            absent = _absent(store, meeting, rank) if meeting else []
            raise timed_out(rank.rank, timeout, absent or [0], _PURPOSE)
    return meeting


def _absent(store: Any, meeting: Meeting, rank: DataRank) -> list[int]:
    return [other for other in range(1, rank.world_size) if not store.check([f"{meeting.name}/joined/{other}"])]
