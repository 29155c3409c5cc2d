"""Corpora in the shapes of real ones. Each has a few distinct files, and the rest are links to those."""

import gzip
import io
import json
import random
import tarfile
from contextlib import suppress
from functools import partial
from itertools import islice

import corpus
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard
from PIL import Image

_DISTINCT_BYTES = 100e6  # of text in a file, after which it comes again, far beyond any compressor's window


def _rows(count, size, first=0, wide=False):
    """``wide`` adds the other columns of FineWeb, so that there are nine."""
    for row in corpus.rows(count, size, first):
        number = row["id"]
        others = {
            "dump": f"CC-MAIN-2024-{number % 50:02d}",
            "url": f"https://example.org/{number * 2654435761 % 2**32:x}/{row['text'][:20]}",
            "date": f"2024-02-{1 + number % 28:02d}T10:{number % 60:02d}:00 UTC",
            "file_path": f"crawl-data/segments/{number // 5000}/warc/part-{number // 900:05d}.warc.gz",
            "language": "en",
            "language_score": 0.65 + number * 7919 % 3500 / 10_000,
            "token_count": len(row["text"]) // 4,
        }
        yield row | others if wide else row


def _count_distinct(size):
    return min(200_000, int(_DISTINCT_BYTES / size))


def _parquet(path, nbytes, size=3400, wide=False):
    """As FineWeb: snappy, with 1,000 rows a group."""
    firsts = range(0, _count_distinct(size), 1000)
    groups = [pa.Table.from_pylist(list(_rows(1000, size, first, wide))) for first in firsts]
    with path.open("wb") as file, pq.ParquetWriter(file, groups[0].schema) as writer:
        while file.tell() < nbytes:
            writer.write_table(random.choice(groups))


def _json_lines(count, size, first=0, wide=False):
    return "".join(json.dumps(row) + "\n" for row in _rows(count, size, first, wide)).encode()


def _compressed(path, nbytes, size=3400, wide=False):
    """As C4 or DCLM, by the file's ending."""
    text = _json_lines(_count_distinct(size), size, wide=wide)
    member = gzip.compress(text, 4) if path.suffix == ".gz" else zstandard.compress(text)
    with path.open("wb") as file:
        while file.tell() < nbytes:
            file.write(member)


def _small_zstd(path, nbytes):
    """As SlimPajama, at a tenth of its files' size."""
    path.write_bytes(zstandard.compress(_json_lines(int(nbytes / 1200), 4000, random.randrange(10**6))))


def _images(path, nbytes, side=400):
    """A WebDataset shard of JPEG files, each with a caption. With a side of 400 they have about 100 KB."""
    pixels = np.random.default_rng(0).integers(0, 255, (side, side, 3), np.uint8)
    with tarfile.open(path, "w") as shard:
        for row in islice(corpus.rows(10**9, 100), int(nbytes / 100_000 * (400 / side) ** 2)):
            cropped = np.roll(pixels, row["id"], 1)[: random.randint(side * 3 // 4, side)]
            Image.fromarray(cropped).save(image := io.BytesIO(), "JPEG")
            for suffix, data in (("jpg", image.getvalue()), ("txt", row["text"].encode())):
                member = tarfile.TarInfo(f"{row['id']:07d}.{suffix}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))


SHAPES = {  # the suffix, how a file is written, its bytes, distinct files, and all files
    "large-parquet": ("parquet", _parquet, 2e9, 1, 14),
    "large-gzip": ("json.gz", partial(_compressed, size=2200), 300e6, 1, 128),
    "small-zstd": ("jsonl.zst", _small_zstd, 1.5e6, 8, 60_000),
    "image-shards": ("tar", _images, 200e6, 1, 128),
}
SPEED_SHAPES = {  # 4 GB or more each
    "parquet-2GB": ("parquet", _parquet, 2e9, 1, 4),
    "parquet-100MB": ("parquet", _parquet, 100e6, 1, 40),
    "parquet-nine-columns": ("parquet", partial(_parquet, wide=True), 100e6, 1, 40),
    "parquet-short-rows": ("parquet", partial(_parquet, size=200), 100e6, 1, 40),
    "zstd-2GB": ("jsonl.zst", _compressed, 2e9, 1, 8),
    "zstd-100MB": ("jsonl.zst", _compressed, 100e6, 1, 40),
    "zstd-nine-columns": ("jsonl.zst", partial(_compressed, wide=True), 100e6, 1, 40),
    "zstd-short-rows": ("jsonl.zst", partial(_compressed, size=200), 100e6, 1, 40),
    "gzip-100MB": ("jsonl.gz", _compressed, 100e6, 1, 40),
    "gzip-nine-columns": ("jsonl.gz", partial(_compressed, wide=True), 100e6, 1, 40),
    "gzip-short-rows": ("jsonl.gz", partial(_compressed, size=200), 100e6, 1, 40),
    "tar-100KB": ("tar", _images, 200e6, 1, 24),
    "tar-20KB": ("tar", partial(_images, side=180), 100e6, 1, 48),
}
HUB_SHAPES = {
    "hub-parquet": SPEED_SHAPES["parquet-100MB"],
    "hub-gzip": SPEED_SHAPES["gzip-100MB"],
    "hub-small-zstd": ("jsonl.zst", _small_zstd, 1.5e6, 8, 3000),
    "hub-tar": SPEED_SHAPES["tar-100KB"],
}
RESUME_SHAPES = {"hub-many-gzip": ("jsonl.gz", _compressed, 100e6, 1, 1024)}


def build(root, name):
    suffix, write, nbytes, distinct, files = (SHAPES | SPEED_SHAPES | HUB_SHAPES | RESUME_SHAPES)[name]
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
