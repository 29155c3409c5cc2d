"""A corpus of real prose: paragraphs from the documentation inside Python and the installed scientific packages."""

import ast
import gzip
import importlib.util
import io
import json
import random
import sysconfig
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard


@cache
def prose():
    folders = [Path(importlib.util.find_spec(name).origin).parent for name in ("numpy", "pandas", "sympy", "torch")]
    files = [*Path(sysconfig.get_path("stdlib")).glob("*.py"), *(f for folder in folders for f in folder.rglob("*.py"))]
    paragraphs = {}
    for file in sorted(files):
        with suppress(SyntaxError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                    for paragraph in (ast.get_docstring(node) or "").split("\n\n"):
                        text = " ".join(paragraph.split())
                        if len(text) > 80 and sum(c.isalpha() or c == " " for c in text) > 0.9 * len(text):
                            paragraphs[text] = None
    return list(paragraphs)


def rows(count, size, first=0):
    """Rows of ``size`` characters on average, each of paragraphs picked at random."""
    generator, paragraphs = random.Random(first), prose()
    for number in range(first, first + count):
        length, text = int(size * generator.uniform(0.5, 1.5)), io.StringIO()
        while text.tell() < length:
            text.write(generator.choice(paragraphs) + "\n")
        yield {"id": number, "text": text.getvalue()[:length]}


def build(folder, kind="parquet", count=100_000, size=3400, files=4, group=1000):
    """Write the files unless they are there, and return their folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(files):
        path = folder / f"part-{number:03d}.{kind}"
        if path.exists():
            continue
        part, draft = list(rows(count // files, size, number * (count // files))), folder.with_suffix(".draft")
        if kind == "parquet":
            pq.write_table(pa.Table.from_pylist(part), draft, row_group_size=group, compression="snappy")
        else:
            data = "".join(json.dumps(row) + "\n" for row in part).encode()
            compress = {"jsonl": bytes, "jsonl.zst": zstandard.compress, "jsonl.gz": lambda d: gzip.compress(d, 4)}
            draft.write_bytes(compress[kind](data))
        draft.rename(path)
    return folder


def repeated(folder, source, times):
    """The files of ``source`` so many times over, as links."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for copy in range(times):
        for file in source.iterdir():
            with suppress(FileExistsError):
                (folder / f"{copy}-{file.name}").hardlink_to(file)
    return folder


def build_distinct(folder, files=8):
    """Text in which no line comes twice: the sources and documents of Python and of all installed packages."""
    if (folder / f"part-{files - 1:03d}.parquet").exists():
        return
    roots = {Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")}
    paths = sorted(path for root in roots for suffix in ("py", "h", "md", "rst") for path in root.rglob(f"*.{suffix}"))
    seen, documents, text = set(), [], ""
    for path in filter(Path.is_file, paths):
        for line in path.read_text(errors="replace").splitlines():
            line = " ".join(line.split())
            if 20 < len(line) < 1000 and line not in seen:
                seen.add(line)
                text += line + "\n"
            if len(text) > 1700 + len(documents) * 7919 % 3400:
                documents.append({"id": len(documents), "text": text})
                text = ""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(files):
        table = pa.Table.from_pylist(documents[number::files])
        pq.write_table(table, folder / f"part-{number:03d}.parquet", row_group_size=1000)


def build_all(root):
    build(root / "parquet")
    build(root / "zstd", "jsonl.zst")
    build(root / "gzip", "jsonl.gz")
    repeated(root / "tenfold", root / "parquet", 10)
    (root / "classes").mkdir(exist_ok=True)
    for number in range(16):
        pq.write_table(
            pa.table({"id": [number] * 6000}), root / "classes" / f"part-{number}.parquet", row_group_size=1000
        )
