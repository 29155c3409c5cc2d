"""Uneven data, and what a whole cluster would be given of it."""

from collections import Counter
from itertools import islice

import numpy as np
from support import PROSE, save, stream

from shardmark import StatefulDataLoader


def text(number, length):
    start = number * 7919 % (len(PROSE) - length)
    return PROSE[start : start + length]


def files(folder, shapes, kind="parquet", group=1000, first=0):
    """A stream with a file for each pair of a number of rows and their length. ``label`` is the file's number."""
    for label, (rows, length) in enumerate(shapes):
        each = [{"id": i, "label": label, "text": text(i, length)} for i in range(first, first + rows)]
        save(folder / f"part-{label:03d}.{kind}", each, group)
        first += rows
    return stream(folder)


def letters(text):
    return {"input_ids": list(text.encode())}


def on_cluster(data, world_size, batch_size=8):
    """A loader for one process that gives the global batches of so many ranks with default lanes."""
    first_rank = StatefulDataLoader(data, batch_size, rank=0, world_size=world_size)
    plan = first_rank._snapshot()
    first_rank._adapter().prepare(plan)
    loader = StatefulDataLoader(data, batch_size * world_size, collate_fn=list)
    loader.load_state_dict(first_rank._save(plan))
    return loader


def samples(loader, count=None):
    return list(islice((sample for batch in loader for sample in batch), count))


def worst_tenth(is_member, weights=None):
    """How far the members' share of any tenth is from their share of the whole. Tenths have equal weight."""
    is_member = np.asarray(is_member, float)
    weights = np.ones(len(is_member)) if weights is None else np.asarray(weights, float)
    tenths = ((np.cumsum(weights) - weights / 2) * 10 / weights.sum()).astype(int)
    shares = np.bincount(tenths, is_member * weights) / np.bincount(tenths, weights)
    return np.abs(shares - np.average(is_member, weights=weights)).max()


def unseen_and_repeated(numbers, rows):
    counts = Counter(numbers)
    return 1 - len(counts) / rows, sum(count > 1 for count in counts.values()) / rows
