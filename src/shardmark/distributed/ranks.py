"""Which data rank this process is. Under model parallelism, several processes are replicas of one data rank."""

import re
from typing import Any, NamedTuple

import torch.distributed as dist

from shardmark.compat import has_store
from shardmark.errors import whole_number

RankAndSize = tuple[int, int]

_DATA_DIMENSION = re.compile(r"(dp|ddp|fsdp|hsdp|data|replicate).*|shard|batch", re.IGNORECASE)
_MODEL_DIMENSION = re.compile(r"(tp|cp|sp|pp|mp|tensor|context|sequence|pipeline|model)(_parallel)?", re.IGNORECASE)


class DataRank(NamedTuple):
    rank: int = 0
    world_size: int = 1
    group: Any = None  # a process group in which every data rank has the same number of members


def given_rank(rank: int | None, world_size: int | None) -> RankAndSize | None:
    """Check the arguments ``rank`` and ``world_size``."""
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None or whole_number("rank", rank, 0) >= whole_number("world_size", world_size):
        raise ValueError(f"Give both rank and world_size, the first below the second, not {rank} and {world_size}.")
    return int(rank), int(world_size)


def find_rank(given: RankAndSize | None, group: Any) -> DataRank:
    """``group`` is a process group, a ``DeviceMesh``, or None for the default group if there is one."""
    if hasattr(group, "mesh_dim_names"):
        is_of_data = group.ndim == 1 and not all(map(_MODEL_DIMENSION.fullmatch, group.mesh_dim_names or [""]))
        given, group = (given, group.get_group()) if is_of_data else (_rank_on_mesh(group), None)
    if group is None and dist.is_available() and dist.is_initialized():
        group = dist.group.WORLD
    if group is None:
        return DataRank(*given) if given else DataRank()
    rank, world_size = given or (group.rank(), group.size())
    has_all_ranks = world_size > 1 and group.size() % world_size == 0 and has_store(group)
    return DataRank(rank, world_size, group if has_all_ranks else None)


def _rank_on_mesh(mesh: Any) -> RankAndSize:
    names = mesh.mesh_dim_names or [str(number) for number in range(mesh.ndim)]
    for name in names:
        if not _DATA_DIMENSION.fullmatch(name) and not _MODEL_DIMENSION.fullmatch(name):
            raise ValueError(
                f"It is not known whether the processes along the mesh's dimension {name!r} need different batches. "
                "Name it dp... or tp, cp, sp or pp, or pass the data-parallel group as group=."
            )
    rank, world_size = 0, 1
    for name in filter(_DATA_DIMENSION.fullmatch, names):
        rank = rank * mesh[name].size() + mesh.get_local_rank(name)
        world_size *= mesh[name].size()
    return rank, world_size
