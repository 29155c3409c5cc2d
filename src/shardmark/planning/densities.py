"""Weighs a few files by their rows or tokens, where equal bytes would not give the lanes equal numbers of samples."""

from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np

from shardmark.errors import leaving_bad_data_to_the_run
from shardmark.formats.reader import FILE_START, FULL
from shardmark.order.deal import Span
from shardmark.pipeline.block import content_bytes
from shardmark.pipeline.lane import Lane
from shardmark.pipeline.needs import Size
from shardmark.sources.source import Source

_MOST_DIFFERENCE = 1.15  # between files that count as alike
_LARGEST_DENSITY = 999
_MEASURED_ROWS = 64
_THREADS = 16


def measure_file(source: Source, lane: Lane, file: int) -> Size:
    """The size of all of a file, from its first piece."""
    for piece in source.pieces(lane, Span(file), FILE_START, 0):
        if not piece.rows:
            continue
        rows = piece.rows * FULL / (piece.stop - piece.start)
        if nbytes := source.reader.count_text_bytes(file):
            return Size(rows, nbytes * source.weights[file] / source.reader.files[file].size)
        sample = piece.load(np.arange(0, piece.rows, -(-piece.rows // _MEASURED_ROWS)))
        return Size(rows, rows * content_bytes(sample) / max(1, len(sample)))
    return Size(0, 0)


def find_densities(source: Source, lane: Lane, counts_tokens: bool) -> tuple[int, ...]:
    """For each file, its samples a byte in proportion to the others'. Empty if they are alike.

    Each file is measured, since one that is unlike the others can hold much of the data.
    """
    files = source.included_files
    if len(files) < 2:
        return ()

    def density_of(file: int) -> float:
        if not counts_tokens and (unit_size := source.reader.unit_size(file)) and unit_size.unit_rows is not None:
            return unit_size.unit_rows / unit_size.unit_bytes
        with leaving_bad_data_to_the_run():
            size = measure_file(source, lane, file)
            return (size.nbytes if counts_tokens else size.rows) / source.weights[file]
        return 0

    with ThreadPoolExecutor(_THREADS) as threads:
        found = {file: density for file, density in zip(files, threads.map(density_of, files)) if density}
    if not found or max(found.values()) <= _MOST_DIFFERENCE * min(found.values()):
        return ()
    usual, scale = median(found.values()), _LARGEST_DENSITY / max(found.values())
    return tuple(max(1, round(found.get(file, usual) * scale)) for file in range(len(source.weights)))
