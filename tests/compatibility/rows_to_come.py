"""Which rows a run has delivered and which are still to come, for states that go on in another order.

A row is a pass, a file and a number in that file. Like the recorded cases, this runs under any release.
"""

import base64
import itertools
import sys
import zlib
from collections import defaultdict
from typing import NamedTuple

from recorded_cases import make_loader
from support import resumed, saved

import shardmark

QUIET_STEPS = 30
"""An endless run has finished the passes under way once so many steps have had no row of them."""


class Row(NamedTuple):
    passes: int
    file: str
    number: int

    @property
    def folder(self):
        return self.file.partition("/")[0]


def rows_of_step(loader, batch):
    """``provenance`` does not tell a row's pass, so that is read from the private tags of the step."""
    if not isinstance(loader, shardmark.StatefulDataLoader):
        return [Row(0, "by id", batch["id"])]
    origins = sys.modules[shardmark.Origin.__module__]
    step = loader._loop.last.step if hasattr(loader, "_loop") else loader._last
    codes = [code for tag in step.tags for code in origins.trace(tag).codes]
    named = itertools.chain.from_iterable(loader.provenance())
    return [
        Row(origins.decode(code).passes, name_of(origin.file), origin.row)
        for code, origin in zip(codes, named, strict=True)
    ]


def name_of(path):
    """With its folder, unless it is a link in the corpus's own, whose name is left to chance."""
    return f"links/{path.rpartition('/')[2]}" if "-part-" in path else "/".join(path.split("/")[-2:])


def open_at(case, sources, state):
    """One loader that takes the samples of all the case's ranks, or the dataset if that is iterated alone."""
    dataset = case.build(sources)
    return resumed(dataset if case.alone else make_loader(case.on_one_rank(), dataset, rank=0), state)


def passes_under_way(delivered):
    """The latest pass over each folder."""
    latest = defaultdict(int)
    for row in delivered:
        latest[row.folder] = max(latest[row.folder], row.passes)
    return latest


def rows_still_to_come(loader, delivered, is_endless):
    """In the order in which they come, to the end of the epoch or else of the passes under way."""
    state = saved(loader)
    latest, rows, quiet = passes_under_way(delivered), [], 0
    for batch in loader:
        if not rows and saved(loader)["epoch"] != state["epoch"]:
            break
        own = [row for row in rows_of_step(loader, batch) if not is_endless or row.passes <= latest[row.folder]]
        rows += own
        quiet = 0 if own else quiet + 1
        if quiet == QUIET_STEPS:
            break
    return rows


def dump_rows(rows):
    """A set of rows as text: for each pass and file, a bit for each row."""
    bits = defaultdict(int)
    for row in rows:
        bits[row.passes, row.file] |= 1 << row.number
    lines = (f"{passes}\t{file}\t{each:x}" for (passes, file), each in sorted(bits.items()))
    return base64.b64encode(zlib.compress("\n".join(lines).encode(), 9)).decode()


def parse_rows(text):
    rows = set()
    for line in zlib.decompress(base64.b64decode(text)).decode().splitlines():
        passes, file, bits = line.split("\t")
        digits = reversed(f"{int(bits, 16):b}")
        rows.update(Row(int(passes), file, number) for number, digit in enumerate(digits) if digit == "1")
    return rows
