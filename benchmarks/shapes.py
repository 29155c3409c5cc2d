"""Corpora in the shapes of real ones. Each has a few distinct files, and the rest are links to those."""

import gzip
import io
import json
import random
import tarfile
from contextlib import suppress
from itertools import islice

import corpus
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from PIL import Image


def _parquet(path, nbytes):
    """As FineWeb: snappy, with 1,000 rows a group. The text comes again after 100 groups."""
    groups = [pa.Table.from_pylist(list(corpus.rows(1000, 3400, 1000 * number))) for number in range(100)]
    with path.open("wb") as file, pq.ParquetWriter(file, groups[0].schema) as writer:
        while file.tell() < nbytes:
            writer.write_table(random.choice(groups))


def _json_lines(count, size, first=0):
    return "".join(json.dumps(row) + "\n" for row in corpus.rows(count, size, first)).encode()


def _gzip(path, nbytes):
    """As C4."""
    text = _json_lines(40_000, 2200)
    with path.open("wb") as file, gzip.open(file, "wb", 4) as compressed:
        while file.tell() < nbytes:
            compressed.write(text)


def _zstd(path, nbytes):
    """As SlimPajama, at a tenth of its files' size."""
    path.write_bytes(zstandard.compress(_json_lines(int(nbytes / 1200), 4000, random.randrange(10**6))))


def _large_zstd(path, nbytes):
    """As DCLM. The text comes again after 130 MB, far beyond the compressor's window."""
    text = _json_lines(40_000, 3400)
    with path.open("wb") as file, zstandard.ZstdCompressor().stream_writer(file, closefd=False) as compressed:
        while file.tell() < nbytes:
            compressed.write(text)


def _images(path, nbytes):
    """A WebDataset shard of JPEG files of about 100 KB, each with a caption."""
    pixels = np.random.default_rng(0).integers(0, 255, (400, 400, 3), np.uint8)
    with tarfile.open(path, "w") as shard:
        for row in islice(corpus.rows(10**9, 100), int(nbytes / 100_000)):
            Image.fromarray(np.roll(pixels, row["id"], 1)[: random.randint(300, 400)]).save(
                image := io.BytesIO(), "JPEG"
            )
            for suffix, data in (("jpg", image.getvalue()), ("txt", row["text"].encode())):
                member = tarfile.TarInfo(f"{row['id']:07d}.{suffix}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))


SHAPES = {  # the suffix, how a file is written, its bytes, distinct files, and all files
    "large-parquet": ("parquet", _parquet, 2e9, 1, 14),
    "large-gzip": ("json.gz", _gzip, 300e6, 1, 128),
    "small-zstd": ("jsonl.zst", _zstd, 1.5e6, 8, 60_000),
    "image-shards": ("tar", _images, 200e6, 1, 128),
}
SPEED_SHAPES = {  # over 4 GB each, and small enough for the peers that index or decompress all files first
    "speed-parquet": ("parquet", _parquet, 2e9, 1, 4),
    "speed-zstd": ("jsonl.zst", _large_zstd, 200e6, 1, 21),
    "speed-gzip": ("jsonl.gz", _gzip, 300e6, 1, 14),
    "speed-images": ("tar", _images, 200e6, 1, 24),
}


def build(root, name):
    suffix, write, nbytes, distinct, files = (SHAPES | SPEED_SHAPES)[name]
    paths = [root / name / f"chunk{number // 6000}" / f"part-{number:05d}.{suffix}" for number in range(files)]
    if paths[-1].exists():
        return
    random.seed(0)
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if number < distinct:
            write(path, nbytes)
        else:
            with suppress(FileExistsError):
                path.hardlink_to(paths[number % distinct])
