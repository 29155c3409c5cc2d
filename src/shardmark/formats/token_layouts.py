"""How each kind of token file is laid out, from its header and from the files beside it."""

import io
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from shardmark.errors import DataError, summary
from shardmark.formats.token_indexes import (
    DatatroveIndex,
    DocumentIndex,
    EqualLengths,
    MegatronIndex,
    OlmoIndex,
    read_array,
)
from shardmark.storage.fetch import read_range
from shardmark.storage.files import File
from shardmark.storage.retry import Retrier

COMPANIONS = {
    "megatron": (".bin", (".idx",)),
    "datatrove": (".ds", (".ds.index", ".ds.loss", ".ds.metadata")),
    "olmo": (".npy", (".csv.gz",)),
}
"""By format: the ending of the file with the tokens, and those of the files that may lie beside it."""

_NPY_MAGIC = b"\x93NUMPY"
_HEAD_BYTES = 4096
_LLMC_HEADER_BYTES = 1024
_LLMC_KINDS = {(20240520, 1): ("<u2", 50256), (20240801, 7): ("<u4", 128000)}
"""By magic and version: the type, and the separator of the tokenizer that llm.c uses with them."""
_MOST_UNLISTED_TOKENS = 1 << 24


class UnknownType(DataError, ValueError):
    """A file does not say its type. That is no damage, so it is never skipped."""


class Layout(NamedTuple):
    dtype: "np.dtype[Any]"
    start: int  # the byte of the first token
    tokens: int
    documents: DocumentIndex | None = None
    separator: int | None = None  # the usual one, if the format has one
    separator_leads: bool = False  # it begins each document, and does not end it
    loss: File | None = None  # a byte for each token, which is 0 where the token has no label


class TokenFile(NamedTuple):
    """A file, those beside it by their endings, and the type that the user has named."""

    data: File
    beside: Mapping[str, File]
    dtype: "np.dtype[Any] | None"
    retrier: Retrier

    def head(self) -> bytes:
        return read_range(self.data, 0, _HEAD_BYTES, self.retrier)


def layout_of(file: TokenFile, format: str | None) -> Layout:
    layout = FORMATS[format or _format_of(file)](file)
    if file.dtype is not None and file.dtype != layout.dtype.newbyteorder("<"):
        raise UnknownType(f"holds {layout.dtype.name}, and dtype= is {file.dtype.name}", file.data.name)
    return layout


def _format_of(file: TokenFile) -> str:
    if ".idx" in file.beside:
        return "megatron"
    if file.data.name.endswith(".ds"):
        return "datatrove"
    head = file.head()
    if head.startswith(_NPY_MAGIC):
        return "npy"
    if file.data.name.endswith(".npy"):
        return "olmo"
    magic, version, tokens = _llmc_header(head)
    has_its_size = tokens and file.data.size - _LLMC_HEADER_BYTES in (2 * tokens, 4 * tokens)
    is_llmc = any(magic == known or (version == own and has_its_size) for known, own in _LLMC_KINDS)
    return "llmc" if is_llmc else "bare"


def _bare(file: TokenFile) -> Layout:
    data = file.data
    if file.dtype is None:
        raise UnknownType(
            'has no header or index that tells the type of its tokens. Pass it, as in load_tokens(..., dtype="uint16")',
            data.name,
        )
    if data.size % file.dtype.itemsize:
        raise DataError(f"is cut short: {data.size:,} bytes are no whole number of {file.dtype.name}", data.name)
    return Layout(file.dtype, 0, data.size // file.dtype.itemsize)


def _megatron(file: TokenFile) -> Layout:
    if ".idx" not in file.beside:
        raise DataError("has no .idx file beside it", file.data.name)
    index = MegatronIndex(file.beside[".idx"], file.data, file.retrier)
    return Layout(index.dtype, 0, index.tokens, index)


def _llmc_header(head: bytes) -> tuple[int, int, int]:
    return struct.unpack_from("<3I", head.ljust(12, b"\0"))


def _llmc(file: TokenFile) -> Layout:
    magic, version, tokens = _llmc_header(file.head())
    if (magic, version) not in _LLMC_KINDS:
        raise DataError(f"is no file of llm.c: it has the magic {magic} and the version {version}", file.data.name)
    kind, separator = _LLMC_KINDS[magic, version]
    layout = Layout(np.dtype(kind), _LLMC_HEADER_BYTES, tokens, separator=separator, separator_leads=True)
    return _of_its_size(layout, file.data)


def _npy(file: TokenFile) -> Layout:
    """Each row of a table is a document."""
    head = io.BytesIO(file.head())
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
        shape, is_by_columns, dtype = read_header(head)
    except Exception as error:
        raise DataError(f"is no readable .npy file: {summary(error)}", file.data.name) from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (is_by_columns and len(shape) == 2):
        order = " in Fortran's order" * is_by_columns
        raise DataError(f"holds {dtype.name} of shape {shape}{order}, and not rows of tokens", file.data.name)
    layout = _of_its_size(Layout(dtype, head.tell(), int(np.prod(shape))), file.data)
    if len(shape) == 2:
        return layout._replace(documents=EqualLengths(file.data.name, layout.tokens, shape[1]))
    return _with_listed_documents(layout, file)


def _olmo(file: TokenFile) -> Layout:
    return _npy(file) if file.head().startswith(_NPY_MAGIC) else _with_listed_documents(_bare(file), file)


def _with_listed_documents(layout: Layout, file: TokenFile) -> Layout:
    """Tokens that the list leaves out must be one unfinished document, so they cannot hold the token in front."""
    if ".csv.gz" not in file.beside:
        return layout
    index = OlmoIndex(file.beside[".csv.gz"], layout.tokens, file.retrier)
    if unlisted := layout.tokens - index.listed_tokens:
        is_plausible = index.listed_tokens and unlisted <= _MOST_UNLISTED_TOKENS
        start = layout.start + (index.listed_tokens - 1) * layout.dtype.itemsize
        rest = read_array(file.data, start, unlisted + 1, layout.dtype, file.retrier) if is_plausible else None
        if rest is None or rest[0] in rest[1:]:
            raise index.disagreement(f"it ends after {index.listed_tokens:,} tokens, and there are {layout.tokens:,}")
    return layout._replace(documents=index)


def _datatrove(file: TokenFile) -> Layout:
    dtype, declared_tokens = _datatrove_metadata(file)
    layout = _bare(file._replace(dtype=dtype or file.dtype))
    if declared_tokens is not None:
        _of_its_size(layout._replace(tokens=declared_tokens), file.data)
    index, loss = file.beside.get(".ds.index"), file.beside.get(".ds.loss")
    if loss and loss.size != layout.tokens:
        raise DataError(f"has {loss.size:,} bytes, and {file.data.name} has {layout.tokens:,} tokens", loss.name)
    return layout._replace(documents=DatatroveIndex(index, layout.tokens, file.retrier) if index else None, loss=loss)


def _datatrove_metadata(file: TokenFile) -> "tuple[np.dtype[Any] | None, int | None]":
    """Its first line ends with "|" and the bytes of a token, except in early releases. Its second counts the tokens."""
    metadata = file.beside.get(".ds.metadata")
    lines = read_range(metadata, 0, _HEAD_BYTES, file.retrier).splitlines() if metadata else []
    _, bar, size = lines[0].strip().rpartition(b"|") if lines else (b"", b"", b"")
    dtype = np.dtype(f"<u{size.decode()}") if bar and size in (b"2", b"4") else None
    return dtype, int(lines[1]) if len(lines) > 1 and lines[1].strip().isdigit() else None


def _of_its_size(layout: Layout, data: File) -> Layout:
    size = layout.start + layout.tokens * layout.dtype.itemsize
    if data.size != size:
        raise DataError(f"has {data.size:,} bytes, and its {layout.tokens:,} declared tokens take {size:,}", data.name)
    return layout


FORMATS: dict[str, Callable[[TokenFile], Layout]] = {
    "megatron": _megatron,
    "llmc": _llmc,
    "datatrove": _datatrove,
    "olmo": _olmo,
    "npy": _npy,
    "bare": _bare,
}
