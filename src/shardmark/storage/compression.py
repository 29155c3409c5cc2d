"""The decompressors that we run ourselves, by the names that datasets gives them."""

import bz2
import lzma
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from isal import igzip, isal_zlib

from shardmark.storage.fetch import OpenStreams, read_range
from shardmark.storage.files import File
from shardmark.storage.retry import Retrier

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ANY_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long` writes

CODECS: dict[str, Callable[[Any], Any]] = {
    "gzip": igzip.open,
    "bz2": bz2.open,
    "xz": lzma.open,
    "zstd": lambda raw: zstd.open(raw, options=_ANY_WINDOW),
}
CORRUPT_STREAM: Any = (
    EOFError,
    OSError,
    lzma.LZMAError,
    zlib.error,
    isal_zlib.error,
    zstd.ZstdError,
)


_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(wbits=31),
    "bz2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    "zstd": lambda: zstd.ZstdDecompressor(options=_ANY_WINDOW),
}
SAMPLE_BYTES = 1 << 20
_SAMPLE_STEP = 4 << 10
_MOST_SAMPLE_OUTPUT = 16 << 20
_USUAL_RATIO = 3


def plain_size(file: File, retrier: Retrier) -> int:
    """About how large a file is once it is decompressed."""
    return estimate_size(file, read_range(file, 0, SAMPLE_BYTES, retrier)) if file.codec else file.size


def estimate_size(file: File, sample: bytes) -> int:
    """The same, from the first ``SAMPLE_BYTES``. It is fed in fixed steps, so no library's buffers change it."""
    if file.codec not in _DECOMPRESSORS:
        return _USUAL_RATIO * file.size
    decompressor = _DECOMPRESSORS[file.codec]()
    plain = used = 0
    with suppress(*CORRUPT_STREAM):
        for start in range(0, len(sample), _SAMPLE_STEP):
            data = sample[start : start + _SAMPLE_STEP]
            stop = start + len(data)
            while data and plain < _MOST_SAMPLE_OUTPUT:
                if output := len(decompressor.decompress(data)):
                    plain, used = plain + output, stop
                data = decompressor.unused_data if decompressor.eof else b""
                if decompressor.eof:  # another member may follow
                    decompressor = _DECOMPRESSORS[file.codec]()
    if len(sample) == file.size and 0 < plain < _MOST_SAMPLE_OUTPUT:
        return plain
    return plain * file.size // used if used else _USUAL_RATIO * file.size


def read_head(file: File, retrier: Retrier, size: int = 4096) -> bytes:
    """The first bytes, decompressed. A corrupt stream gives none, and is left for the reader to report."""
    if not file.codec:
        return read_range(file, 0, size, retrier)
    try:
        with CODECS[file.codec](OpenStreams().open(file, retrier)) as stream:
            return bytes(stream.read(size))
    except CORRUPT_STREAM:
        return b""
