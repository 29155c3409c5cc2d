"""Tells where the documents of a token file begin. An index is read by ranges, and checked as far as it is read."""

import struct
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from shardmark.errors import DataError, FetchError, summary
from shardmark.storage.compression import CODECS
from shardmark.storage.fetch import OpenStreams, read_range
from shardmark.storage.files import File
from shardmark.storage.retry import Retrier

Edges = NDArray[np.int64]
"""The tokens at which some consecutive documents begin, and then the one at which the last of them ends."""

_SEARCHED = 2048  # documents are read at a time in a search
_MOST_SEQUENCES = 1 << 25  # in one read of a Megatron index


def read_array(file: File, start: int, count: int, dtype: Any, retrier: Retrier) -> NDArray[Any]:
    """So many numbers from a byte on."""
    return np.frombuffer(read_range(file, start, start + count * np.dtype(dtype).itemsize, retrier), dtype)


class DocumentIndex(ABC):
    """Of a file with so many ``documents`` and ``tokens``. ``name`` is the file that errors blame."""

    name: str
    documents: int
    tokens: int

    @abstractmethod
    def read_edges(self, first: int, stop: int, retrier: Retrier) -> Edges:
        """Those of the documents from ``first`` up to ``stop``, unchecked."""

    def edges(self, first: int, stop: int, retrier: Retrier) -> Edges:
        edges = self.read_edges(first, stop, retrier)
        ends_fit = (first > 0 or edges[0] == 0) and (stop < self.documents or edges[-1] == self.tokens)
        if not ends_fit or edges[0] < 0 or edges[-1] > self.tokens or (np.diff(edges) < 0).any():
            raise self.disagreement(
                f"its documents {first:,} to {stop:,} do not lie in order within {self.tokens:,} tokens"
            )
        return edges

    def disagreement(self, fault: str) -> DataError:
        return DataError(f"the index disagrees with its data: {fault}", self.name)

    def first_from(self, token: int, retrier: Retrier) -> int:
        """The number of the first document that begins at a token or after it.

        It guesses by the mean length, which mostly takes two reads. Every third guess halves what is left.
        """
        low, high, low_token, high_token, tries = 0, self.documents, 0, self.tokens, 0
        while low < high and token > 0:
            tries += 1
            share = (token - low_token) / max(1, high_token - low_token) if tries % 3 else 0.5
            first = max(low, min(high - _SEARCHED, low + int(share * (high - low)) - _SEARCHED // 2))
            stop = min(high, first + _SEARCHED)
            edges = self.edges(first, stop, retrier)
            if token <= edges[0]:
                high, high_token = first, int(edges[0])
            elif token > edges[-1]:
                low, low_token = stop, int(edges[-1])
            else:
                return first + int(np.searchsorted(edges, token))
        return low


class EqualLengths(DocumentIndex):
    """The rows of an array, or stretches of a file whose documents are unknown."""

    def __init__(self, name: str, tokens: int, length: int) -> None:
        self.name, self.tokens, self._length = name, tokens, max(1, length)
        self.documents = -(-tokens // self._length)

    def read_edges(self, first: int, stop: int, retrier: Retrier) -> Edges:
        return np.minimum(np.arange(first, stop + 1) * self._length, self.tokens)


class DatatroveIndex(DocumentIndex):
    """The end of each document, in tokens."""

    def __init__(self, file: File, tokens: int, retrier: Retrier) -> None:
        self._file, self.name, self.tokens, self.documents = file, file.name, tokens, file.size // 8
        last_end = int(read_array(file, 8 * self.documents - 8, 1, "<i8", retrier)[0]) if self.documents else 0
        if file.size % 8 or last_end != tokens:
            raise self.disagreement(f"it ends after {last_end:,} tokens, and there are {tokens:,}")

    def read_edges(self, first: int, stop: int, retrier: Retrier) -> Edges:
        ends = read_array(self._file, 8 * max(0, first - 1), stop - first + bool(first), "<i8", retrier)
        return ends if first else np.append(0, ends)


class MegatronIndex(DocumentIndex):
    """It lists the lengths and offsets of *sequences*, and then the sequences at which documents begin."""

    _MAGIC = b"MMIDIDX\0\0"
    _HEADER = struct.Struct("<9sQBQQ")
    _TYPES = (None, "u1", "i1", "<i2", "<i4", "<i8", None, None, "<u2")  # by code; the missing ones are floats

    def __init__(self, file: File, data: File, retrier: Retrier) -> None:
        self._file, self.name = file, file.name
        head = read_range(file, 0, self._HEADER.size, retrier).ljust(self._HEADER.size, b"\xff")
        magic, version, code, self._sequences, entries = self._HEADER.unpack(head)
        if magic != self._MAGIC or version != 1:
            raise DataError("is no index of Megatron: its magic or its version is wrong", file.name)
        if code >= len(self._TYPES) or not (kind := self._TYPES[code]):
            raise DataError(f"has values of type {code}, which are no tokens", file.name)
        self.dtype: np.dtype[Any] = np.dtype(kind)
        self._offsets_at = self._HEADER.size + 4 * self._sequences
        self._documents_at = self._offsets_at + 8 * self._sequences
        if file.size < self._documents_at + 8 * entries or not entries:
            raise DataError(f"is cut short: it is to list {self._sequences:,} sequences", file.name)
        self.documents, self.tokens = entries - 1, data.size // self.dtype.itemsize

        last = max(0, self._sequences - 1)
        end = int(self._byte_edges(last, self._sequences, retrier)[-1])
        if end != data.size:
            raise DataError(f"has {data.size:,} bytes, and {file.name} says {end:,}. One is cut or stale", data.name)
        if read_array(file, self._documents_at + 8 * self.documents, 1, "<i8", retrier)[0] != self._sequences:
            raise self.disagreement("its last document does not end with its last sequence")

    def read_edges(self, first: int, stop: int, retrier: Retrier) -> Edges:
        starts = read_array(self._file, self._documents_at + 8 * first, stop - first + 1, "<i8", retrier)
        low, high = int(starts[0]), int(starts[-1])
        if not 0 <= low <= high <= min(self._sequences, low + _MOST_SEQUENCES) or (np.diff(starts) < 0).any():
            raise self.disagreement(f"its documents {first:,} to {stop:,} name sequences that are not there")
        edges: Edges = self._byte_edges(low, high, retrier)[starts - low] // self.dtype.itemsize
        return edges

    def _byte_edges(self, first: int, stop: int, retrier: Retrier) -> Edges:
        """Of sequences. The one that follows them is read too, so that each length is compared with an offset."""
        count = min(stop + 1, self._sequences) - first
        if count <= 0:
            return np.array([self.tokens * self.dtype.itemsize if self._sequences else 0])
        lengths = read_array(self._file, self._HEADER.size + 4 * first, count, "<i4", retrier)
        offsets = read_array(self._file, self._offsets_at + 8 * first, count, "<i8", retrier)
        ends = offsets + lengths.astype(np.int64) * self.dtype.itemsize
        if (ends[:-1] != offsets[1:]).any() or offsets[0] % self.dtype.itemsize:
            raise self.disagreement(f"the lengths of its sequences {first:,} to {stop:,} do not fit their offsets")
        return np.append(offsets, ends[-1])[: stop - first + 1]


class OlmoIndex(DocumentIndex):
    """A gzipped CSV, whose first columns are each document's start and end. It can only be read whole.

    OLMo's own writer leaves out the tokens after the last separator. Here they are one more document.
    """

    def __init__(self, file: File, tokens: int, retrier: Retrier) -> None:
        self.name, self.tokens = file.name, tokens
        starts, ends = _read_spans(file, retrier)
        edges = np.append(0, ends)
        if not np.array_equal(starts, edges[:-1]) or edges[-1] > tokens or (ends < starts).any():
            raise self.disagreement(f"its documents do not follow each other within {tokens:,} tokens")
        self.listed_tokens = int(edges[-1])
        edges = np.append(edges, tokens) if self.listed_tokens < tokens else edges
        self._edges = edges.astype(np.min_scalar_type(tokens))
        self.documents = len(edges) - 1

    def read_edges(self, first: int, stop: int, retrier: Retrier) -> Edges:
        return self._edges[first : stop + 1].astype(np.int64)


def _read_spans(file: File, retrier: Retrier) -> tuple[Edges, Edges]:
    unnamed = pyarrow.csv.ReadOptions(autogenerate_column_names=True, use_threads=False)
    wanted = pyarrow.csv.ConvertOptions(column_types={"f0": pa.int64(), "f1": pa.int64()}, include_columns=["f0", "f1"])
    try:
        with CODECS["gzip"](OpenStreams().open(file, retrier)) as text:
            if not text.peek(1):
                return np.zeros(0, np.int64), np.zeros(0, np.int64)
            table = pyarrow.csv.read_csv(text, unnamed, convert_options=wanted)
    except (FetchError, MemoryError):
        raise
    except Exception as error:
        raise DataError(f"is no readable list of documents: {summary(error)}", file.name) from None
    return table["f0"].fill_null(-1).to_numpy(), table["f1"].fill_null(-1).to_numpy()
