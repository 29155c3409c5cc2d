"""Picks a lane's own rows from a piece of a place, and puts them in order."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shardmark.formats.reader import FilePiece, Reader
from shardmark.order.layout import EVERY_ROW, Place
from shardmark.order.seeds import GOLDEN, permutation
from shardmark.pipeline.block import Block, codes_of, join
from shardmark.pipeline.origins import PLACE_SHIFT, Tag

_MARK = 1 << PLACE_SHIFT
_BATCHES_IN_A_PLACE = 1 << 32


def single_rows(piece: FilePiece, place: Place, seed: int, shuffles: bool, scatters: bool) -> Block:
    """Under a shuffle, a piece starts at a random row and wraps around.

    It is permuted instead if the plan ``scatters``, or if lanes share it.
    """
    own = None if place.share == EVERY_ROW else _stride(np.arange(piece.rows), place.share, seed)
    if shuffles and (scatters or own is not None):
        return piece.load(permutation(piece.rows, seed) if own is None else own[permutation(len(own), seed)])
    block = piece.load(own)
    if shuffles and (first := seed % max(1, len(block))):
        return join([block.cut(first, len(block)), block.cut(0, first)])
    return block


def in_file_order(block: Block) -> Block:
    """Without marks. The leftovers of an earlier plan may have some, or may have been shuffled."""
    codes = [code % _MARK for code in codes_of(block)]
    block = replace(block, tags=list(codes))
    if codes == sorted(codes):
        return block
    return block.pick(np.array(sorted(range(len(codes)), key=codes.__getitem__), np.intp))


def marked(block: Block, place: Place, joins_next_file: bool) -> Block:
    """The rows of a whole place, with a mark that is equal only for rows that may be in one batch."""
    mark = place.sequence if joins_next_file else _first_mark_of(place)
    return replace(block, tags=list(map((mark * _MARK).__add__, codes_of(block))))


def whole_batches(block: Block, place: Place, reader: Reader, batch_rows: int, seed: int) -> Block:
    """The lane's share of a shared place. Each batch has a mark of its own, and goes to one lane."""
    codes, first_mark = codes_of(block), _first_mark_of(place)
    batches = [spot // batch_rows % _BATCHES_IN_A_PLACE for spot in reader.spots_in_file(codes)]
    tags: list[Tag] = [code + (first_mark + batch) * _MARK for code, batch in zip(codes, batches)]
    skips = () if place.share[0] else block.skips  # the lane with the first share counts the bad rows
    return replace(block, tags=tags, skips=skips).pick(_stride(np.array(batches), place.share, seed))


def _first_mark_of(place: Place) -> int:
    return (place.number + 1) * _BATCHES_IN_A_PLACE


def _stride(numbers: NDArray[np.intp], share: tuple[float, float], seed: int) -> NDArray[np.intp]:
    """The indices of a share of these numbers. Multiples of the golden ratio space them evenly, whatever the share."""
    spots = ((numbers.astype(np.uint64) * GOLDEN + np.uint64(seed)) >> np.uint64(11)) / 2.0**53
    return np.flatnonzero((spots >= share[0]) & (spots < share[1]))
