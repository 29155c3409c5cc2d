"""zstd in large steps gives what the zstandard package gives."""

import io
import random
from contextlib import suppress

import pytest
import zstandard

from shardmark.storage.compression import CODECS, CORRUPT_STREAM, decompress_in_parts

SKIPPABLE_FRAME = b"\x50\x2a\x4d\x18\x03\x00\x00\x00abc"


def text(size):
    return random.Random(size).randbytes(size).hex().encode()


def parts_of(packed):
    return decompress_in_parts("zstd", io.BytesIO(packed), 100_000)


@pytest.mark.parametrize("sizes", [[10], [700_000], [3, 0, 300_000, 40, 200_000], [0]])
def test_frames_of_any_size_are_read_to_the_end_and_a_cut_one_raises(sizes):
    packed = SKIPPABLE_FRAME.join(zstandard.compress(text(size)) for size in sizes)
    parts = list(parts_of(packed))
    assert b"".join(parts) == b"".join(map(text, sizes))
    assert all(0 < len(part) <= 100_000 for part in parts)
    with pytest.raises(CORRUPT_STREAM):
        list(parts_of(packed[:-1]))


@pytest.mark.parametrize("size", [20_000, 700_000])
def test_a_wrong_checksum_costs_no_more_than_in_the_librarys_own_reader(size):
    whole = text(size)
    compressor = zstandard.ZstdCompressor(write_checksum=True).compressobj()
    blocks = [
        compressor.compress(whole[start : start + 3000]) + compressor.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        for start in range(0, len(whole), 3000)
    ]
    packed = b"".join(blocks) + compressor.flush()[:-4] + bytes(4)
    ours = theirs = b""
    with suppress(*CORRUPT_STREAM), CODECS["zstd"](io.BytesIO(packed)) as reader:
        while part := reader.read1(100_000):
            theirs += part
    with pytest.raises(CORRUPT_STREAM):
        for part in parts_of(packed):
            ours += part
    assert whole.startswith(ours)
    assert len(ours) >= len(theirs) > 0
