"""What a parquet footer tells of the memory that a row group needs."""

import pyarrow.parquet as pq

from shardmark.formats.reader import ROW_OVERHEAD_BYTES, Footprint
from shardmark.order.sizes import SIZES

STREAM_BUFFER_BYTES = 2 << 20
_PAGE_BYTES = 1 << 20
_ROWS_BETWEEN_PAGE_CHECKS = 1024  # pyarrow's writer ends a page no sooner, however large the rows are
_COPIES_OF_A_PAGE = 3  # in a decoder: as stored, decompressed, and as a dictionary
_LEAST_VALUE_BYTES = 4  # once decoded, while a run of equal values is stored in next to none


def decoded_bytes(group: pq.RowGroupMetaData) -> int:
    """A group's size in memory with all its columns, where those whose values repeat are kept as dictionaries."""
    chunks = map(group.column, range(group.num_columns))
    stored = sum(max(chunk.total_uncompressed_size, _LEAST_VALUE_BYTES * chunk.num_values) for chunk in chunks)
    return max(1, int(stored + ROW_OVERHEAD_BYTES * group.num_rows))


def has_huge_pages(group: pq.RowGroupMetaData) -> bool:
    """Whether decoding a group bit by bit would take more memory than all its rows do."""
    return _streaming_bytes(group) >= decoded_bytes(group)


def footprint(group: pq.RowGroupMetaData) -> Footprint:
    whole = decoded_bytes(group)
    on_disk = sum(group.column(leaf).total_compressed_size for leaf in range(group.num_columns))
    place = piece = max(whole, SIZES.piece)
    if whole > SIZES.whole_group + SIZES.piece:
        place = min(whole, _streaming_bytes(group))
        piece = place + whole if has_huge_pages(group) else place
    return Footprint(place, piece, whole / max(1, on_disk), whole / max(1, group.num_rows))


def may_expand(chunk: pq.ColumnChunkMetaData) -> bool:
    """Whether a column is stored as short references to values that repeat, and may so be far larger than it looks."""
    if not chunk.has_dictionary_page or chunk.num_values * chunk.total_uncompressed_size <= SIZES.whole_group:
        return False
    reference_bytes = chunk.total_compressed_size - (chunk.data_page_offset - chunk.dictionary_page_offset)
    # In a group of up to 1,024 rows, the writer puts every value in the dictionary, even if none repeats. References
    # then take ten bits each, so only shorter ones show that values repeat.
    bytes_a_reference = 1 if chunk.num_values <= _ROWS_BETWEEN_PAGE_CHECKS else 4
    return bool(reference_bytes < bytes_a_reference * chunk.num_values)


def _streaming_bytes(group: pq.RowGroupMetaData) -> int:
    """The memory for decoding a group bit by bit. The footer does not give the size of pages, so it is a guess."""
    share = min(1, _ROWS_BETWEEN_PAGE_CHECKS / max(1, group.num_rows))
    sizes = (group.column(leaf).total_uncompressed_size for leaf in range(group.num_columns))
    pages = sum(max(min(size, _PAGE_BYTES), size * share) for size in sizes)
    return int(_COPIES_OF_A_PAGE * pages + SIZES.piece)
