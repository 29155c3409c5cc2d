"""The decompressors that we run ourselves, by the names that datasets gives them."""

import bz2
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any, BinaryIO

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
MAX_ROW_BYTES = 256 << 20
SAMPLE_BYTES = 1 << 20
_SAMPLE_STEP = 4 << 10
_LAST_SAMPLE_STEPS = 16
_ZSTD_STEP = 256 << 10
_MOST_SAMPLE_OUTPUT = 16 << 20
_USUAL_RATIO = 3


class LineTooLong(Exception):
    def __init__(self, start: int = 0) -> None:
        self.start = start  # the byte at which the line begins, if that is known

    def __str__(self) -> str:
        return f"a line is longer than the limit of {MAX_ROW_BYTES >> 20} MB"


def with_limited_lines(stream: Any) -> io.BufferedReader:
    """The same bytes, or ``LineTooLong`` before another library has gathered such a line in memory."""
    return io.BufferedReader(_LimitedLines(stream), 1 << 16)


class _LimitedLines(io.RawIOBase):
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._open_bytes = 0  # since the last line end

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(min(len(buffer), SAMPLE_BYTES))
        last_end = max(data.rfind(b"\n"), data.rfind(b"\r"))
        self._open_bytes = len(data) - last_end - 1 + (self._open_bytes if last_end < 0 else 0)
        if self._open_bytes > MAX_ROW_BYTES:
            raise LineTooLong
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._stream.seek(offset, whence))

    def tell(self) -> int:
        return int(self._stream.tell())

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


def decompress_in_parts(codec: str, raw: BinaryIO, most_bytes: int) -> Iterator[bytes]:
    """All of a file, in parts that are not empty. The part in which a fault shows is lost."""
    given = 0
    if codec == "zstd":
        with suppress(zstd.ZstdError):  # the reader below then gets closer to the damage, and raises there
            for part in filter(None, _zstd_in_large_steps(raw, most_bytes)):
                given += len(part)
                yield part
            return
        raw.seek(0)
    with CODECS[codec](raw) as stream:
        if given:
            stream.seek(given)
        yield from iter(partial(stream.read1, most_bytes), b"")


def _zstd_in_large_steps(raw: BinaryIO, most_bytes: int) -> Iterator[bytes]:
    """The library's own reader takes in 8 KB at a time. A thread would wait for the GIL after each of those."""
    frame = None
    while data := raw.read(_ZSTD_STEP):
        while data or (frame and not frame.needs_input):
            frame = frame or _DECOMPRESSORS["zstd"]()
            yield frame.decompress(data, most_bytes)
            data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame:
        raise EOFError("the compressed stream is cut short")


class Members:
    """Decompresses all the members of a file, each up to its checksum, from parts of any size."""

    def __init__(self, codec: str) -> None:
        self._make = _DECOMPRESSORS[codec]
        self._current: Any = None  # between members

    def feed(self, data: bytes) -> bytes:
        plain = []
        while data := data if self._current else data.lstrip(b"\0"):  # some writers pad a member
            self._current = self._current or self._make()
            plain.append(self._current.decompress(data))
            data, self._current = (self._current.unused_data, None) if self._current.eof else (b"", self._current)
        return b"".join(plain)

    def check_end(self) -> None:
        if self._current:
            raise EOFError("the compressed stream is cut short")


def plain_size(file: File, retrier: Retrier) -> int:
    """About how large a file is once it is decompressed."""
    return estimate_size(file, read_range(file, 0, SAMPLE_BYTES, retrier)) if file.codec else file.size


def estimate_size(file: File, sample: bytes) -> int:
    """The same, from the first ``SAMPLE_BYTES``. It decides the order, so no library's buffers may change it.

    It is defined by fixed steps. A thread waits for the GIL after each, so only the last are taken one by one if that
    gives the same answer. bz2 has too long blocks for that.
    """
    if file.codec not in _DECOMPRESSORS:
        return _USUAL_RATIO * file.size
    steps_at_once = 0 if file.codec == "bz2" else max(0, len(sample) // _SAMPLE_STEP - _LAST_SAMPLE_STEPS)
    plain, used = _measure_sample(file.codec, sample, steps_at_once)
    if steps_at_once and used <= steps_at_once * _SAMPLE_STEP:
        plain, used = _measure_sample(file.codec, sample, 0)
    if len(sample) == file.size and 0 < plain < _MOST_SAMPLE_OUTPUT:
        return plain
    return plain * file.size // used if used else _USUAL_RATIO * file.size


def _measure_sample(codec: str, sample: bytes, steps_at_once: int) -> tuple[int, int]:
    """How many bytes come out, and how many had gone in at the last step that gave some."""
    decompressor = _DECOMPRESSORS[codec]()
    edges = [0, *range(max(1, steps_at_once) * _SAMPLE_STEP, len(sample), _SAMPLE_STEP), len(sample)]
    plain = used = 0
    with suppress(*CORRUPT_STREAM):
        for start, stop in pairwise(edges):
            data = sample[start:stop]
            most_output = _MOST_SAMPLE_OUTPUT if len(data) > _SAMPLE_STEP else sys.maxsize
            while data and plain < _MOST_SAMPLE_OUTPUT:
                if output := len(decompressor.decompress(data, most_output)):
                    plain, used = plain + output, stop
                data = decompressor.unused_data if decompressor.eof else b""
                if decompressor.eof:  # another member may follow
                    decompressor = _DECOMPRESSORS[codec]()
    return plain, used


def read_head(file: File, retrier: Retrier, size: int = 4096) -> bytes:
    """The first bytes, decompressed. A corrupt stream gives none, and is left for the reader to report."""
    if not file.codec:
        return read_range(file, 0, size, retrier)
    return decompress_head(file, OpenStreams().open(file, retrier), size)


def decompress_head(file: File, raw: Any, size: int = 4096) -> bytes:
    try:
        with CODECS[file.codec](raw) as stream:
            return bytes(stream.read(size))
    except CORRUPT_STREAM:
        return b""
