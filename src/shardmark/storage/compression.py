"""The decompressors that we run ourselves, by the names that datasets gives them."""

import bz2
import lzma
import sys
import zlib
from collections.abc import Callable
from typing import Any

from isal import igzip, isal_zlib

from shardmark.storage.fetch import RangedFile, read_range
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


def read_head(file: File, retrier: Retrier, size: int = 4096) -> bytes:
    """The first bytes, decompressed. A corrupt stream gives none, and is left for the reader to report."""
    if not file.codec:
        return read_range(file, 0, size, retrier)
    try:
        with CODECS[file.codec](RangedFile(file, retrier, 1 << 20)) as stream:
            return bytes(stream.read(size))
    except CORRUPT_STREAM:
        return b""
