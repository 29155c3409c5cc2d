"""For accelerate. ``accelerator.prepare(loader)`` needs nothing from here."""

from shardmark.integrations import _needs
from shardmark.loader.accelerated import rank_of

with _needs("accelerate"):
    from accelerate import Accelerator

__all__ = ["data_rank"]


def data_rank(accelerator: Accelerator) -> dict[str, int]:
    """The loader's `rank` and `world_size` under model parallelism, for one that does not go through `prepare`.

    Args:
        accelerator: Yours. A layout that we do not know, such as Megatron-LM's, raises `ValueError`.

    Example:
        ```python
        loader = StatefulDataLoader(data, batch_size=8, **data_rank(Accelerator()))
        ```
    """
    return dict(zip(("rank", "world_size"), rank_of(accelerator)))
