"""The files behind the recorded states, made from their rows' numbers alone.

File sizes decide the order, and another release of a compressor or of pyarrow writes other sizes. So each such file
is padded, in a way that its readers allow, to a size that depends only on its rows.
"""

import bz2
import gzip
import hashlib
import io
import json
import lzma
import tarfile
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from datasets import load_dataset


class File(NamedTuple):
    rows: int
    length: int = 60  # of an average text
    group: int = 25  # rows in a row group or record batch
    damage: str = ""


UNEVEN = [File(310), File(0), File(47, 400), File(530, 25, 90), File(1), File(140, 150, 7)]
LARGE = [File(1500, 3000, 130), File(2900, 900, 400), File(700, 5000, 50)]  # several pieces of 2 MB each
SMALL_FORMATS = ["parquet", "jsonl", "jsonl.gz", "jsonl.zst", "jsonl.bz2", "jsonl.xz", "csv", "txt", "json", "arrow"]

FOLDERS = {kind: [file for file in UNEVEN if file.rows or "jsonl" in kind] for kind in [*SMALL_FORMATS, "tar"]} | {
    "parquet": UNEVEN,
    "large.parquet": LARGE,
    "large.jsonl": LARGE,
    "large.jsonl.gz": LARGE,
    **dict.fromkeys(["large.txt", "large.tar", "large.arrow"], LARGE),
    **dict.fromkeys(["short.jsonl", "short.jsonl.gz"], (File(30_000, 12), File(9000, 80))),
    "large.jsonl.bz2": [File(1500, 2000), File(300)],  # its size is estimated from a sample
    "long.jsonl": [File(7000, 10_000)],  # 70 MB, so that even a terabyte's places cut it
    "ids.jsonl": [File(40_000, damage="no text")],
    "large.csv": [File(23_000, 12), File(900, 80)],  # datasets reads 10,000 rows at a time
    "huge-group.parquet": [File(3300, 6000, 3300), File(1900, 6000, 1900)],  # one above 16 MB, and one below
    "many-groups.parquet": [File(40 + 37 * i % 90, 20 + 13 * i % 50, 2) for i in range(36)],
    "many-files.jsonl.gz": [File(3 + 7 * i % 11, 20 + 13 * i % 50) for i in range(310)],
    "lopsided.parquet": [File(500, 90, 500), File(260, 60, 130), File(300, 8, 10)],
    "lopsided.jsonl.gz": [File(400), File(170), File(115), *(File(12 + i) for i in range(9))],
    "damaged.jsonl": [File(90), File(700, damage="lines")],
    "damaged.jsonl.gz": [File(90), File(300, damage="lines"), File(200, damage="cut")],
    "damaged.parquet": [File(90), File(300, group=50, damage="group"), File(80, damage="cut"), File(99, damage="null")],
}
BUILDERS = {"jsonl": "json", "txt": "text", "tar": "webdataset"}


def row(number, length=60):
    size = 1 + length // 4 + number * 7919 % (1 + 3 * length // 2)
    return {"id": number, "text": "t" + hashlib.shake_128(b"%d" % number).hexdigest(size)[:size]}


class Corpus:
    """Writes each folder of ``FOLDERS`` when it is first asked for."""

    def __init__(self, root):
        self.root = Path(root)

    def stream(self, name, **options):
        suffix = name.partition(".")[2] if name not in SMALL_FORMATS and "." in name else name
        paths = [self.root / name / f"part-{number:03d}.{suffix}" for number in range(len(FOLDERS[name]))]
        if not paths[0].parent.exists():
            paths[0].parent.mkdir(parents=True)
            first = 0
            for path, file in zip(paths, FOLDERS[name]):
                rows = [row(number, file.length) for number in range(first, first + file.rows)]
                path.write_bytes(_encode(suffix, rows, file))
                first += file.rows
        kind = suffix.partition(".")[0]
        files = list(map(str, paths))
        return load_dataset(BUILDERS.get(kind, kind), data_files=files, split="train", streaming=True, **options)


def _encode(suffix, rows, file):
    kind, _, codec = suffix.partition(".")
    data = _WRITERS[kind](rows, file)
    return _compress(codec, data, file) if codec else data


def _table(rows):
    return pa.Table.from_pylist(rows, pa.schema({"id": pa.int64(), "text": pa.string()}))


def _room(rows, file):
    """A size that any release of pyarrow stays under."""
    return 1000 + sum(len(each["text"] or "") + 16 for each in rows) + 300 * (len(rows) // file.group)


def _parquet(rows, file):
    if file.damage == "null":
        rows = [each | {"text": None} if each["id"] % 9 == 0 else each for each in rows]
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False, "store_schema": False}
    pq.write_table(_table(rows), buffer := io.BytesIO(), row_group_size=file.group, **options)
    data = bytearray(buffer.getvalue())
    if file.damage == "group":
        start = pq.read_metadata(buffer).row_group(2).column(1).data_page_offset
        data[start : start + 200] = b"\xff" * 200
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    data[footer:footer] = bytes(_room(rows, file) - len(data))
    return data[:-100] if file.damage == "cut" else data


def _arrow(rows, file):
    table = _table(rows)
    with pa.ipc.new_stream(buffer := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, file.group)
    return buffer.getvalue() + bytes(_room(rows, file) - len(buffer.getvalue()))


def _json_lines(rows, file):
    def line(each):
        broken = file.damage == "lines" and each["id"] % 23 in (0, 1)
        each = {"id": each["id"]} if file.damage == "no text" else each
        return json.dumps(each)[: -5 if broken else None] + "\n" * (2 if each["id"] % 101 == 50 else 1)

    return "".join(map(line, rows)).encode()


def _tar(rows, file):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for each in rows:
            for suffix, value in (("cls", each["id"]), ("txt", each["text"])):
                member = tarfile.TarInfo(f"{each['id']:06d}.{suffix}")
                member.size = len(str(value))
                archive.addfile(member, io.BytesIO(str(value).encode()))
    return buffer.getvalue()


def _compress(codec, data, file):
    size = 200 + len(data) * 3 // 4 // 4 * 4
    if codec == "bz2":  # its one implementation has not changed its output in decades
        return bz2.compress(data)
    if codec == "xz":  # then bytes that begin no stream, which readers ignore
        packed = lzma.compress(data, preset=1)
        return packed + b"\xff" * (size - len(packed))
    if codec == "zst":  # then a frame that readers skip
        packed = zstandard.compress(data)
        padding = size - len(packed) - 8
        return packed + b"\x50\x2a\x4d\x18" + padding.to_bytes(4, "little") + bytes(padding)
    packed, empty = gzip.compress(data, 1, mtime=0), gzip.compress(b"", mtime=0)
    while room := size - len(packed):  # then empty members with long names
        name = b"n" * ((room if room < 60_000 else 50_000) - len(empty) - 1) + b"\0"
        packed += empty[:3] + b"\x08" + empty[4:10] + name + empty[10:]
    return packed + empty[:6] if file.damage == "cut" else packed


_WRITERS = {
    "parquet": _parquet,
    "arrow": _arrow,
    "jsonl": _json_lines,
    "json": lambda rows, file: json.dumps(rows, indent=1).encode(),
    "csv": lambda rows, file: ("id,text\n" + "".join("{id},{text}\n".format(**each) for each in rows)).encode(),
    "txt": lambda rows, file: "".join(each["text"] + "\n" for each in rows).encode(),
    "tar": _tar,
}
