"""load_tokens, against the documents that were written."""

import gzip
import re
import struct
from collections import Counter
from itertools import groupby

import numpy as np
import pytest
import torch
from support import joined, megabyte_of, prose, recipe, resumed, saved, take, write
from token_files import EOS, LAYOUTS, as_stored, document, options_for, write_corpus, write_tokens

from shardmark import DataError, StatefulDataLoader, StateMismatchError, load_tokens, mix
from shardmark.testing import assert_resumes

SIZES = [900, 1, 0, 130, 300]
pytestmark = pytest.mark.filterwarnings("ignore:shardmark")


def rows_of(data, column="input_ids", steps=None, **options):
    loader = data if isinstance(data, StatefulDataLoader) else StatefulDataLoader(data, 16, collate_fn=list, **options)
    return [row[column] for batch in take(loader, steps) for row in batch]


def between_separators(tokens):
    return [list(group) for is_separator, group in groupby(tokens, EOS.__eq__) if not is_separator]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("megabyte", [1 << 20, 1 << 10])
def test_rows_are_the_documents_and_know_their_places(tmp_path, layout, megabyte):
    stored = [as_stored(layout, each) for each in write_corpus(tmp_path, layout, SIZES)]
    places = [(f"part-{file:03d}", row) for file, size in enumerate(SIZES) for row in range(size)]
    with megabyte_of(megabyte):
        data = load_tokens(tmp_path, **options_for(layout))
        assert rows_of(data) == stored
        assert rows_of(data.skip(850).take(200)) == stored[850:1050]

        def make(batch_size):
            return StatefulDataLoader(data.shuffle(1, 20), batch_size, collate_fn=list, lanes=5)

        head = rows_of(first := make(16), steps=50)
        found = {}
        for batch in (second := resumed(make(9), saved(first))):
            for row, [(_, file, number)] in zip(batch, second.provenance()):
                found[re.search(r"part-\d+", file)[0], number] = row["input_ids"]
        assert found.items() <= dict(zip(places, stored)).items()
        assert sorted(head + list(found.values())) == sorted(stored)


@pytest.mark.parametrize(
    ("layout", "separator"),
    [("llmc", "before"), ("bare", "after"), *(("megatron", each) for each in ("before", "after", "both", "none"))],
)
def test_pack_gives_one_separator_a_document(tmp_path, as_if_large, layout, separator):
    documents = list(map(document, range(700)))
    before, after = [EOS] * (separator in ("before", "both")), [EOS] * (separator in ("after", "both"))
    write_tokens(tmp_path / "a", layout, [before + each + after for each in documents])
    data = load_tokens(tmp_path / "a.bin", lanes=1, **options_for(layout))
    batches = list(StatefulDataLoader(data.pack(64, remainder="pad", pad_token_id=0), 4))
    tokens = torch.cat([batch["input_ids"].flatten() for batch in batches])
    assert tokens.dtype == torch.int64
    assert tokens[tokens != 0].tolist() == joined([*each, EOS] for each in documents)


def test_tokens_mix_with_text_and_resume(tmp_path, as_if_large):
    documents = write_corpus(tmp_path / "tokens", "llmc", SIZES)
    texts = write(tmp_path / "text", [90, 7], make=lambda number: prose(number, 60))

    def make(workers=0):
        sources = {"tokens": load_tokens(f"{tmp_path}/tokens/*").shuffle(), "text": recipe(texts).tokenize(str.encode)}
        data = mix(sources, {"tokens": 9, "text": 1}, by="tokens", max_passes=dict.fromkeys(sources, 1))
        data = data.pack(2048, "whole", eos_token_id=EOS, window=4)
        return StatefulDataLoader(data, 2, num_workers=workers, lanes=3)

    batches = take(loader := make(2))
    found = joined(map(between_separators, joined(batch["input_ids"] for batch in batches)))
    assert sorted(found) == sorted(documents + [list(prose(number, 60)["text"].encode()) for number in range(97)])
    assert loader.stats()["tokens/tokens"] == sum(len(each) + 1 for each in documents)
    assert_resumes(make, steps=5)


@pytest.mark.parametrize("layout", ["megatron", "bare"])
def test_holdouts_and_changes_lose_no_document(tmp_path, as_if_large, layout):
    stored = [as_stored(layout, each) for each in write_corpus(tmp_path, layout, SIZES)]
    parts = load_tokens(tmp_path, **options_for(layout)).train_test_split(40)
    assert sorted(rows_of(parts["test"]) + rows_of(parts["train"].shuffle(), lanes=3)) == sorted(stored)

    def make(lanes):
        data = load_tokens(tmp_path, **options_for(layout), exclude=["part-003.bin"] * (lanes == 7))
        return StatefulDataLoader(data.shuffle(0, 10), 8, collate_fn=list, lanes=lanes)

    head = rows_of(first := make(2), steps=60)
    later = [as_stored(layout, document(number)) for number in range(5000, 5200)]
    write_tokens(tmp_path / "part-009", layout, later)
    with pytest.raises(StateMismatchError):
        resumed(make(2), saved(first))
    report = (second := make(7)).load_state_dict(saved(first), strict=False)
    seen = Counter(map(tuple, head + rows_of(second)))
    assert seen.keys() >= set(map(tuple, stored[:901] + stored[1031:] + later))
    assert seen.total() - len(seen) <= report.max_repeated_rows < 400


@pytest.mark.parametrize("layout", ["megatron", "datatrove", "olmo with list"])
@pytest.mark.parametrize("place", ["hub", "web"])
def test_remote_files_and_their_indexes(hub, repo, tmp_path, layout, place):
    stored = [as_stored(layout, each) for each in write_corpus(hub.root / repo / "data", layout, [90, 7])]
    names = sorted(path.name for path in (hub.root / repo / "data").iterdir() if path.suffix in (".bin", ".ds", ".npy"))
    on_the_web = [f"{hub.url.replace('127.0.0.1', 'localhost')}/files/{repo}/data/{name}" for name in names]
    dtype = "uint16" if layout == "olmo with list" else None
    where = f"hf://datasets/{repo}/data/*" if place == "hub" else on_the_web
    data = load_tokens(where, dtype=dtype, cache_dir=tmp_path)
    assert rows_of(data, num_workers=2) == stored
    hub.forget()
    assert rows_of(data) == stored
    assert place == "web" or not hub.bytes["file"]


def test_a_large_remote_index_is_read_by_ranges(hub, repo):
    (hub.root / repo).mkdir(parents=True)
    lengths = 1 + np.arange(2_000_000) ** 2 // 10**11 + np.arange(2_000_000) % 3  # ever longer, which misleads a guess
    ends = np.cumsum(lengths)
    ids = np.zeros(ends[-1], "<u2")
    ids[ends - 1] = lengths
    (hub.root / repo / "a.ds").write_bytes(ids.tobytes())
    (hub.root / repo / "a.ds.index").write_bytes(ends.astype("<u8").tobytes())
    with megabyte_of(1 << 14):
        data = load_tokens(f"hf://datasets/{repo}", dtype="uint16").shuffle(0, 10)
        hub.forget()
        rows = rows_of(data, steps=20, lanes=2)
    assert all(row == [0] * (len(row) - 1) + [len(row)] for row in rows) and len(set(map(len, rows))) > 10
    assert hub.bytes["file"] < 8 * len(lengths) / 4


def test_a_file_whose_documents_are_unknown_is_only_joined_end_to_end(tmp_path):
    tokens = joined(as_stored("bare", each) for each in write_corpus(tmp_path, "bare", [500]))
    with pytest.raises(ValueError, match=r"part-000.bin.*dtype="):
        load_tokens(tmp_path)
    data = load_tokens(tmp_path, dtype=torch.uint16, lanes=1)
    assert joined(rows_of(data.pack(100))) == tokens[: len(tokens) // 100 * 100]
    with pytest.raises(ValueError, match="Give load_tokens eos_token_id="):
        data.pack(100, boundaries=True)


def test_other_types_shapes_and_names(tmp_path):
    wide = [[70_000 + each for each in document(number)] for number in range(50)]
    write_tokens(tmp_path / "llama", "llmc", [[128000, *each] for each in wide], "<u4")
    write_tokens(tmp_path / "pair [1]", "megatron", wide, "<i4")
    np.save(tmp_path / "table.npy", table := np.arange(60, dtype=">i8").reshape(12, 5))
    assert rows_of(load_tokens(tmp_path / "llama.bin")) == [[128000, *each] for each in wide]
    assert rows_of(load_tokens(tmp_path / "pair [1]")) == rows_of(load_tokens([tmp_path / "pair [1].idx"])) == wide
    assert rows_of(load_tokens(tmp_path / "table.npy").with_format("torch")) == table.tolist()
    with pytest.raises(DataError, match="holds int32, and dtype= is uint16"):
        load_tokens(tmp_path / "pair [1]", dtype="uint16")
    with pytest.raises(FileNotFoundError):
        load_tokens(tmp_path / "*.ds")


def at(byte, new):
    return lambda data: data[:byte] + new + data[byte + len(new) :]


DAMAGE = [
    *((layout, "", lambda data: data[:-1]) for layout in LAYOUTS),
    *((layout, "", lambda data: data[:-400]) for layout in ("megatron", "llmc", "datatrove", "olmo with list", "npy")),
    ("llmc", "", at(0, b"\1")),
    ("npy", "", at(12, b"?")),
    ("megatron", ".idx", at(0, b"X")),
    ("megatron", ".idx", lambda data: data[:-8]),
    ("megatron", ".idx", at(34 + 4 * 50, struct.pack("<i", 77))),
    ("megatron", ".idx", lambda data: data[:-80] + struct.pack("<q", 10**9) + data[-72:]),
    ("datatrove", ".ds.index", lambda data: data[:-8]),
    ("datatrove", ".ds.index", at(80, struct.pack("<q", 1))),
    ("olmo with list", ".csv.gz", lambda data: data[:-20]),
    ("olmo with list", ".csv.gz", lambda data: gzip.compress(b"".join(gzip.decompress(data).splitlines(True)[:-3]))),
]


@pytest.mark.parametrize(("layout", "ending", "damage"), DAMAGE)
def test_a_damaged_file_is_named_or_skipped(tmp_path, layout, ending, damage):
    stored = [as_stored(layout, each) for each in write_corpus(tmp_path, layout, [30, 100, 9])]
    [path] = (
        each for each in tmp_path.glob(f"part-001{ending or '.*'}") if ending or each.suffix in (".bin", ".ds", ".npy")
    )
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match="part-001"):
        rows_of(load_tokens(tmp_path, **options_for(layout)))
    loader = StatefulDataLoader(load_tokens(tmp_path, **options_for(layout), on_error="skip"), 4, collate_fn=list)
    assert rows_of(loader) == stored[:30] + stored[130:]
    assert loader.stats()["skipped_files"] == 1


def test_a_document_past_the_limit_is_refused(tmp_path, as_if_large, monkeypatch):
    monkeypatch.setattr("shardmark.storage.compression.MAX_ROW_BYTES", 1 << 20)
    for name, length in (("long", 300_000), ("too-long", 1_200_000)):
        write_tokens(tmp_path / name, "bare", [[1] * length + [EOS], [2, EOS]])
    assert list(map(len, rows_of(load_tokens(tmp_path / "long", **options_for("bare"))))) == [300_001, 2]
    with pytest.raises(DataError, match=r"too-long.bin.*limit of 1 MB"):
        rows_of(load_tokens(tmp_path / "too-long", **options_for("bare")))


@pytest.mark.newest
@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_files_of_megatrons_own_writer(tmp_path, dtype):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    documents = list(map(document, range(300)))
    builder = IndexedDatasetBuilder(str(tmp_path / "corpus.bin"), dtype)
    for each in documents:
        builder.add_document(each, [len(each) // 3, len(each) - len(each) // 3])
    builder.finalize(str(tmp_path / "corpus.idx"))
    with megabyte_of(1 << 10):
        assert rows_of(load_tokens(tmp_path / "corpus")) == documents


@pytest.mark.newest
@pytest.mark.parametrize("token_size", [2, 4])
def test_files_of_datatroves_own_writer_keep_their_loss_masks(tmp_path, token_size):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    documents = [[*document(number), EOS] for number in range(300)]
    for name, own in (("a.ds", documents[:200]), ("b.ds", documents[200:])):
        options = {"save_loss_metadata": name == "a.ds", "save_final_metadata": True, "token_size": token_size}
        file = TokenizedFile(str(tmp_path), name, tokenizer_name_or_path="gpt2", **options)
        for each in own:
            file.write(each, np.array(each) % 3 > 0)
        file.close()
    labels = [
        [token if token % 3 or number >= 200 else -100 for token in each] for number, each in enumerate(documents)
    ]
    with megabyte_of(1 << 10):
        data = load_tokens(tmp_path, eos_token_id=EOS, lanes=1)
        assert rows_of(data) == documents
        loader = StatefulDataLoader(data.pack(50, shift=True, remainder="pad"), 3, collate_fn=list)
        found = joined(rows_of(loader, "labels"))
    assert found[: len(joined(labels)) - 1] == joined(labels)[1:]
    assert loader.stats()["labelled_tokens"] == sum(label != -100 for label in found)


@pytest.mark.newest
def test_a_list_of_olmos_own_writer_which_leaves_out_an_unfinished_document(tmp_path):
    from olmo_core.data.utils import write_document_indices

    documents = [*([*document(number), EOS] for number in range(300)), [7, 8, 9]]
    write_document_indices(write_tokens(tmp_path / "a", "olmo", documents), dtype=np.uint16, eos_token_id=EOS)
    assert rows_of(load_tokens(tmp_path, dtype="uint16")) == documents
