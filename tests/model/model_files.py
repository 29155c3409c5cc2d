"""The data of a case: rows that say where they come from, in files of every format.

A row has an ``id``, a ``label`` and a ``text``. Each word of the text begins with its own token, and a token is the
row's id followed by two digits for the word's place. So any token can be traced to its row, file and source, whatever
has joined, cut or packed it. An id does not depend on the other files, so a run may gain or lose some.
"""

import base64
import io
import random
import tarfile
import zipfile
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Features, IterableDataset, Value, load_dataset
from support import save

FEATURES = Features({"id": Value("int64"), "label": Value("int64"), "text": Value("string")})
BUILDERS = {
    "parquet": "parquet",
    "jsonl": "json",
    "jsonl.gz": "json",
    "jsonl.zst": "json",
    "csv": "csv",
    "txt": "text",
    "arrow": "arrow",
    "tar": "webdataset",
    "zip": "json",
}
FORMATS = [*BUILDERS, "generator"]

MOST_WORDS = 100
MOST_ROWS = 50_000
MOST_FILES = 80  # with four sources, tokens then stay below 2**31
PAD, EOS = 0, 1


@dataclass(frozen=True)
class File:
    rows: int
    words: int = 4  # in its longest rows


@dataclass(frozen=True)
class Source:
    number: int  # from 1 to 4
    format: str
    files: tuple[File, ...]
    group: int = 10  # the rows in a row group, a record batch or a member of a zip file
    filler: int = 16  # the random bytes in each word, which no compression can shrink

    def rows_of(self, file_number):
        file = self.files[file_number]
        first_id = (self.number * MOST_FILES + file_number) * MOST_ROWS
        rng = random.Random(first_id)
        for row_id in range(first_id, first_id + file.rows):
            tokens = range(row_id * MOST_WORDS, row_id * MOST_WORDS + rng.randint(1, file.words))
            yield row_from_words([f"{token}:{self._filling(rng)}" for token in tokens])

    def _filling(self, rng):
        return base64.b64encode(rng.randbytes(self.filler)).decode()

    def paths(self, folder):
        if self.format == "generator":
            return []
        return [folder / f"source-{self.number}" / f"part-{i:03d}.{self.format}" for i in range(len(self.files))]

    def write(self, folder):
        for file_number, path in enumerate(self.paths(folder)):
            path.parent.mkdir(exist_ok=True)
            write_file = WRITERS.get(self.format, _write_lines)
            write_file(path, list(self.rows_of(file_number)), self.group)

    def bytes_on_disk(self, folder):
        return sum(path.stat().st_size for path in self.paths(folder))

    def stream(self, folder, file_numbers=None):
        """A stream of datasets, with the same three columns in every format. By default it has all the files."""
        file_numbers = list(range(len(self.files)) if file_numbers is None else file_numbers)
        if self.format == "generator":
            arguments = {"source": self, "file_numbers": file_numbers}
            return IterableDataset.from_generator(generate, FEATURES, arguments)
        paths = [str(self.paths(folder)[number]) for number in file_numbers]
        features = None if self.format in ("txt", "tar") else FEATURES
        stream = load_dataset(BUILDERS[self.format], data_files=paths, features=features, split="train", streaming=True)
        if self.format == "txt":
            return stream.map(lambda row: row_from_words(row["text"].split()), features=FEATURES)
        if self.format == "tar":
            return stream.rename_column("cls", "label").select_columns(list(FEATURES))
        return stream

    def for_shardmark(self, folder, lanes):
        return self.stream(folder)


def row_from_words(words):
    row_id = row_of(tokens_of(words[0])[0])
    return {"id": row_id, "label": row_id % 7, "text": " ".join(words)}


def tokens_of(text):
    """The model's tokenizer."""
    return [int(word.partition(":")[0]) for word in text.split()]


def row_of(token):
    return token // MOST_WORDS


def file_of(row_id):
    """A number that is unique over all sources."""
    return row_id // MOST_ROWS


def source_of(row_id):
    return file_of(row_id) // MOST_FILES


def generate(source, file_numbers):
    for file_number in file_numbers:
        yield from source.rows_of(file_number)


def _write_lines(path, rows, group):
    if path.suffix == ".csv" and not rows:
        path.write_text(",".join(FEATURES) + "\n")
    else:
        save(path, rows)


def _write_parquet(path, rows, group):
    with pq.ParquetWriter(path, FEATURES.arrow_schema) as writer:
        if rows:  # datasets fails on a row group without rows
            writer.write_table(pa.Table.from_pylist(rows, FEATURES.arrow_schema), row_group_size=group)


def _write_arrow(path, rows, group):
    with pa.ipc.new_stream(str(path), FEATURES.arrow_schema) as writer:
        writer.write_table(pa.Table.from_pylist(rows, FEATURES.arrow_schema), max_chunksize=group)


def _write_tar(path, rows, group):
    with tarfile.open(path, "w") as archive:
        for row in rows:
            for extension, column in {"id": "id", "cls": "label", "text": "text"}.items():
                content = str(row[column]).encode()
                member = tarfile.TarInfo(f"{row['id']}.{extension}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))


def _write_zip(path, rows, group):
    """It has at most four members, and one even if there are no rows."""
    rows_a_member = max(group, len(rows) // 4 + 1)
    scratch = path.with_suffix(".jsonl")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for start in range(0, max(1, len(rows)), rows_a_member):
            archive.write(save(scratch, rows[start : start + rows_a_member]), f"{start:06d}.jsonl")
    scratch.unlink()


WRITERS = {"parquet": _write_parquet, "arrow": _write_arrow, "tar": _write_tar, "zip": _write_zip}
