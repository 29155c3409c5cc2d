"""Adds to a batch of packed sequences all that keeps their documents apart in a model of transformers."""

from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import torch

from shardmark.pipeline.tokens import IGNORED

FIELDS = ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "use_cache")
"""Eager attention and SDPA go by the positions, but only without a cache and a mask. Kernels go by the others."""


def positions_of(samples: list[Any]) -> torch.Tensor | None:
    """Call it before the collator, which may drop them. None if a function after ``pack`` has removed or cut them."""
    if not all(isinstance(sample, Mapping) and "position_ids" in sample for sample in samples):
        return None
    rows = [torch.as_tensor(sample["position_ids"]) for sample in samples]
    return torch.stack(rows) if len({row.shape for row in rows}) == 1 else None


def with_boundaries(batch: Any, positions: torch.Tensor | None, fields: Collection[str], made_labels: bool) -> Any:
    """``made_labels`` says that the collator has made any labels, and not ``pack``. A batch that is no dict stays."""
    if not isinstance(batch, MutableMapping) or not torch.is_tensor(ids := batch.get("input_ids")):
        return batch
    positions = batch.get("position_ids") if positions is None else _fitted(positions.to(ids.device), batch)
    if positions is None or positions.shape != ids.shape:
        return batch
    is_start = positions == 0
    is_start[..., 0] = True
    starts = is_start.flatten().nonzero().flatten()
    edges = torch.cat([starts, starts.new_tensor([ids.numel()])]).to(torch.int32)
    longest = int(edges.diff().max())
    numbers = (is_start.flatten().cumsum(0, dtype=torch.int32) - 1).view(ids.shape)
    values = dict(zip(FIELDS, (positions, edges, edges.clone(), longest, longest, numbers, False)))
    if "position_ids" in fields:
        batch.pop("attention_mask", None)
    if made_labels and torch.is_tensor(labels := batch.get("labels")) and labels.shape == ids.shape:
        batch["labels"] = labels.masked_fill(is_start, IGNORED)
    batch.update({name: values[name] for name in FIELDS if name in fields})
    return batch


def _fitted(positions: torch.Tensor, batch: Mapping[str, Any]) -> torch.Tensor | None:
    """A collator may join the samples into one row, or pad them. Its padding then counts as one more document."""
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    if positions.numel() == ids.numel():
        return positions.view(ids.shape)
    if ids.ndim != 2 or positions.numel() % len(ids) or positions.numel() > ids.numel():
        return batch.get("position_ids")
    positions = positions.view(len(ids), -1)
    padding = torch.arange(ids.shape[1] - positions.shape[1], device=ids.device).expand(len(ids), -1)
    is_padded_in_front = mask is not None and not mask[0, 0]
    return torch.cat([padding, positions] if is_padded_in_front else [positions, padding], dim=1)
