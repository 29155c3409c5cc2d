"""Writes token files in each layout, from the formats' descriptions."""

import gzip
import struct
from itertools import accumulate, pairwise

import numpy as np

EOS = 50256
LAYOUTS = ["megatron", "llmc", "datatrove", "olmo", "olmo with list", "npy", "bare"]
ENDINGS = {"datatrove": "ds", "olmo": "npy", "olmo with list": "npy", "npy": "npy"}


def document(number):
    """Its first token names it. Most are short, and a few are longer than a piece under ``as_if_large``."""
    length = 700 + number % 900 if number % 37 == 5 else 1 + number * 7 % 60
    return [number + 1, *((number * 31 + at * 17) % 50_000 + 1 for at in range(length - 1))]


def as_stored(layout, ids, eos=EOS):
    return [eos, *ids] if layout == "llmc" else [*ids, eos]


def write_tokens(path, layout, documents, dtype="<u2"):
    """``documents`` hold their separators. Returns the path of the file with the tokens."""
    path = path.with_suffix("." + ENDINGS.get(layout, "bin"))
    path.parent.mkdir(parents=True, exist_ok=True)
    ids = np.array([token for each in documents for token in each], dtype)
    edges = [0, *accumulate(map(len, documents))]
    header = b""
    if layout == "llmc":
        header = struct.pack("<3i", *((20240520, 1) if ids.itemsize == 2 else (20240801, 7)), len(ids)).ljust(
            1024, b"\0"
        )
    if layout == "npy":
        np.save(path, ids)
        return path
    path.write_bytes(header + ids.tobytes())
    if layout == "megatron":
        path.with_suffix(".idx").write_bytes(_megatron_index(edges, ids.itemsize))
    if layout == "datatrove":
        path.with_suffix(".ds.index").write_bytes(np.array(edges[1:], "<u8").tobytes())
        path.with_suffix(".ds.metadata").write_text(f"gpt2|{ids.itemsize}\n{len(ids)}\n1 kT")
    if layout == "olmo with list":
        lines = "".join(f'{start},{stop},"id, {start}",source,0\n' for start, stop in pairwise(edges))
        path.with_suffix(".csv.gz").write_bytes(gzip.compress(lines.encode()))
    return path


def _megatron_index(edges, itemsize):
    """A document of over ten tokens is two sequences."""
    starts, firsts = [], []
    for start, stop in pairwise(edges):
        firsts.append(len(starts))
        starts += [start, start + 10] if stop - start > 10 else [start]
    lengths = np.diff([*starts, edges[-1]]).astype("<i4")
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, {2: 8, 4: 4}[itemsize], len(starts), len(firsts) + 1)
    arrays = (lengths, np.array(starts, "<i8") * itemsize, np.array([*firsts, len(starts)], "<i8"))
    return header + b"".join(array.tobytes() for array in arrays)


def write_corpus(folder, layout, sizes, first=0):
    """One file for each size. Returns the documents without their separators."""
    documents = []
    for number, size in enumerate(sizes):
        own = [document(each) for each in range(first + len(documents), first + len(documents) + size)]
        write_tokens(folder / f"part-{number:03d}", layout, [as_stored(layout, each) for each in own])
        documents += own
    return documents


def options_for(layout):
    """Only what the files do not say themselves, and the separator."""
    dtype = {"dtype": "uint16"} if layout in ("olmo", "olmo with list", "bare") else {}
    return dtype | ({} if layout == "llmc" else {"eos_token_id": EOS})
