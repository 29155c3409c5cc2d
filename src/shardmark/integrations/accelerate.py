"""For accelerate. ``accelerator.prepare(loader)`` needs nothing from here."""

from shardmark.integrations import _needs
from shardmark.loader.accelerated import rank_of

with _needs("accelerate"):
    from accelerate import Accelerator

__all__ = ["data_rank"]


def data_rank(accelerator: Accelerator) -> dict[str, int]:
    """The loader's ``rank`` and ``world_size`` under tensor or context parallelism, if it is not to be prepared.

    Example::

        loader = StatefulDataLoader(data, batch_size=8, **data_rank(accelerator))
    """
    return dict(zip(("rank", "world_size"), rank_of(accelerator)))
