"""The estimate of a compressed file's size decides the order, so its shortcut must give what its definition gives."""

import bz2
import gzip
import lzma
import random
import zlib
from types import SimpleNamespace

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmark.storage.compression import SAMPLE_BYTES, estimate_size

CODECS = {
    "gzip": (lambda data: gzip.compress(data, 1), lambda: zlib.decompressobj(31)),
    "zstd": (zstandard.compress, lambda: zstandard.ZstdDecompressor().decompressobj()),
    "xz": (lambda data: lzma.compress(data, preset=0), lzma.LZMADecompressor),
    "bz2": (lambda data: bz2.compress(data, 1), bz2.BZ2Decompressor),
}
TEXT = random.Random(0).randbytes(1_200_000).hex().encode()
MEMBERS = [b"", TEXT[:70], TEXT[:100_000], TEXT[:500_000], TEXT, bytes(17 << 20)]


def by_definition(codec, packed):
    """Feed the first megabyte in steps of 4 KB, up to any fault or 16 MB, and scale by the last step that gave some."""
    sample, make = packed[:SAMPLE_BYTES], CODECS[codec][1]
    decompressor, plain, used = make(), 0, 0
    try:
        for start in range(0, len(sample), 4096):
            data = sample[start : start + 4096]
            while data and plain < 16 << 20:
                if output := decompressor.decompress(data):
                    plain, used = plain + len(output), min(len(sample), start + 4096)
                data, decompressor = (decompressor.unused_data, make()) if decompressor.eof else (b"", decompressor)
    except (OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError):
        pass
    if sample == packed and 0 < plain < 16 << 20:
        return plain
    return plain * len(packed) // used if used else 3 * len(packed)


@pytest.fixture(scope="module", params=CODECS)
def members(request):
    return request.param, list(map(CODECS[request.param][0], MEMBERS))


@settings(max_examples=25)
@given(data=st.data())
def test_drawn_members_with_drawn_damage(members, data):
    codec, members = members
    packed = bytearray().join(data.draw(st.lists(st.sampled_from(members), min_size=1, max_size=4)))
    packed += bytes(data.draw(st.sampled_from([0, 0, 300_000])))
    if spot := data.draw(st.sampled_from([0, 0, 9, 200_000, 1_000_000, 1_040_000])):
        packed[spot : spot + 64] = b"\xff" * len(packed[spot : spot + 64])
    packed = bytes(packed)
    file = SimpleNamespace(codec=codec, size=len(packed))
    assert estimate_size(file, packed[:SAMPLE_BYTES]) == by_definition(codec, packed)
