"""The runs that are recorded for each state format. They use public names only, so that any release can run them.

A case that has been recorded must not be edited. Add another.
"""

import hashlib
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
import torch
from datasets import Dataset, IterableDataset, concatenate_datasets, interleave_datasets, load_dataset
from seeded_files import SMALL_FORMATS, row
from support import on_ranks, plain, resumed, saved
from torch.utils import data as torch_data

import shardmark
from shardmark import StatefulDataLoader, StatefulIterableDataset, mix


class Sources:
    """What a case builds on. ``options`` go to every recipe; that is how an older order is asked for."""

    def __init__(self, corpus, **options):
        self.corpus, self.stream, self.options = corpus, corpus.stream, options

    def __call__(self, source="parquet", lanes=3, **options):
        source = self.stream(source) if isinstance(source, str) else source
        return StatefulIterableDataset(source, lanes=lanes, **self.options, **options)


@dataclass(frozen=True)
class Case:
    build: Callable  # from ``Sources`` to a dataset
    batch_size: int | None = 16
    steps: int = 150  # at most; a finite run stops a few steps into its second epoch
    loader: dict = field(default_factory=dict)  # or a function that makes them
    world_size: int = 1
    gloo: bool = False  # real ranks, and not loaders that are told their rank
    pins_ranks: bool = True  # whether it is pinned which rank gets a sample
    after: "Case | None" = None  # a run from whose last state this one starts
    changes: bool = False  # that state is of another recipe
    alone: bool = False  # the dataset is iterated without a loader
    newest: bool = False  # older releases of datasets build another stream

    def on_one_rank(self):
        """With the same global batch, and without workers."""
        options = {name: each for name, each in self.loader.items() if name != "num_workers"}
        return replace(self, batch_size=self.batch_size * self.world_size, world_size=1, gloo=False, loader=options)


def noise(_):
    return {"noise": random.random() + np.random.rand() + torch.rand((), dtype=torch.float64).item()}


def noisy_list(rows):
    return [(each, random.random()) for each in rows]


def letters(text):
    return {"input_ids": list(text.encode())}


def chunks(batch):
    text = "".join(batch["text"])
    return {"text": [text[at : at + 200] for at in range(0, len(text) - 199, 200)]}


def generate(starts):
    return (row(start + i) | noise(i) for start in starts for i in range(30 + start // 4))


def generator():
    return IterableDataset.from_generator(generate, gen_kwargs={"starts": [0, 100, 200, 400]})


def tokens(data, source="parquet", **options):
    return data(source, **options).shuffle(1, 90).tokenize(letters)


def mixture(data, weights, then=lambda mixed: mixed, lanes=3):
    sources = {
        "a": lambda: data(lanes=lanes).shuffle(1, 70),
        "b": lambda: data("jsonl.gz", lanes).filter(lambda each: each["id"] % 5 == 0),
        "c": lambda: data("jsonl", lanes).shuffle(2, 30).map(noise).remove_columns("noise"),
    }
    names = next(iter(weights.values())) if 0 in weights else weights
    return then(mix({name: sources[name]() for name in names}, weights))


def buffered(mixed):
    return mixed.filter(lambda each: each["id"] % 7).shuffle(3, 100)


def reweighted(then, *weights, batch_size=16):
    case = None
    for each in weights:
        size = batch_size if case else 16
        case = Case(lambda data, each=each: mixture(data, each, then), size, 47, after=case)
    return case


def interleaved(probabilities, strategy):
    def build(data):
        parts = [data.stream("parquet"), data.stream("lopsided.parquet").filter(lambda each: each["id"] % 3 == 0)]
        return data(interleave_datasets(parts, probabilities, 0, stopping_strategy=strategy))

    return Case(build, newest=True)


def shuffled(data):
    return data.stream("lopsided.parquet").shuffle(1, buffer_size=50)


def concatenated(data):
    return concatenate_datasets([data.stream("parquet"), data.stream("lopsided.parquet")])


def many_large(data, name):
    """Over 64 MB, as links to the same files."""
    data.stream(name)
    files = sorted((data.corpus.root / name).iterdir())
    copies = 1 + (65 << 20) // sum(file.stat().st_size for file in files)
    links = {data.corpus.root / f"{copy:02d}-{file.name}": file for copy in range(copies) for file in files}
    for link, file in links.items():
        if not link.exists():
            link.hardlink_to(file)
    return load_dataset("json", data_files=list(map(str, links)), split="train", streaming=True).select_columns(["id"])


class Augmented(torch_data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"id": index} | noise(index)


class UnevenBatches(torch_data.Sampler):
    def __iter__(self):
        order = random.sample(range(300), 300)
        while order:
            size = 1 + len(order) % 7
            yield order[:size]
            order = order[size:]


class Lottery(torch_data.Sampler):
    """Draws as it goes, so its order depends on how often it is seeded."""

    def __len__(self):
        return 9000

    def __iter__(self):
        return (random.randrange(9000) for _ in range(9000))


class Replayed(torch_data.IterableDataset):
    def __init__(self):
        self.generator = random.Random()

    def __iter__(self):
        worker = torch_data.get_worker_info()
        order = self.generator.sample(range(333), 333)
        return ({"id": i} | noise(i) for i in (order[worker.id :: worker.num_workers] if worker else order))


class Stateful(torch_data.IterableDataset):
    def __init__(self):
        self.at = self.start = 0

    def __iter__(self):
        worker = torch_data.get_worker_info()
        order = range(worker.id, 333, worker.num_workers) if worker else range(333)
        self.at, self.start = self.start, 0
        for i in order[self.at :]:
            self.at += 1
            yield {"id": i} | noise(i)

    def state_dict(self):
        odd = {1: (b"x", {2.5}), "t": torch.arange(3), "a": np.eye(2), "n": np.float32(1), "inf": float("inf")}
        return {"at": self.at, "odd": odd}

    def load_state_dict(self, state):
        assert repr(state["odd"]) == repr(self.state_dict()["odd"])
        self.start = state["at"]


def sampled(make, size=300, **options):
    return Case(lambda data: Augmented(size), loader=lambda: {"sampler": make()}, **options)


FORMATS = {
    **{kind: Case(lambda data, kind=kind: data(kind).shuffle(1, 70)) for kind in SMALL_FORMATS},
    **{f"{kind} unshuffled": Case(lambda data, kind=kind: data(kind)) for kind in ("parquet", "jsonl", "jsonl.gz")},
    "tar": Case(lambda data: data("tar").shuffle(1, 70).select_columns(["cls", "txt"])),
    "generator": Case(lambda data: data(generator()).shuffle(1, 20)),
    "in memory": Case(lambda data: data(Dataset.from_list([row(i) for i in range(500)]).to_iterable_dataset(5))),
    "parquet filters": Case(lambda data: data(data.stream("parquet", filters=[("id", ">", 99)], columns=["id"]))),
    "resharded": Case(lambda data: data(data.stream("parquet").reshard().shard(2, 1)).shuffle(), newest=True),
    **{
        f"{name} {how}": Case(lambda data, name=name, then=then: then(data(name, 2)), 100, 300)
        for name in ("large.parquet", "large.jsonl", "large.jsonl.gz", "large.csv", "huge-group.parquet")
        for how, then in {"unshuffled": lambda each: each, "shuffled": lambda each: each.shuffle(0, 900, 2)}.items()
    },
    "huge groups on many lanes": Case(lambda data: data("huge-group.parquet", 5).shuffle(), 100),
}
DEALS = {
    f"{name} on {lanes} lanes": Case(lambda data, name=name, lanes=lanes: data(name, lanes).shuffle(4, 10), 5, steps)
    for name, counts, steps in [
        ("many-groups.parquet", (None, 64, 65, 100), 140),
        ("many-files.jsonl.gz", (None, 64, 65), 140),
        ("jsonl", (64, 65), 140),
        ("lopsided.parquet", (4, 5, 12, 48), 230),
        ("lopsided.jsonl.gz", (4, 8, 12, 24), 200),
        ("csv", (12,), 230),
    ]
    for lanes in counts
}
STAGES = {
    "bare stream": Case(lambda data: data(data.stream("parquet").shuffle(5, buffer_size=90), None), newest=True),
    "shuffle=True": Case(lambda data: data(), loader={"shuffle": True, "seed": 7, "collate_fn": noisy_list}),
    "two shuffles": Case(lambda data: data().shuffle(1, 50, spread=3).shuffle(2, 33)),
    "bounds": Case(lambda data: data(data.stream("parquet").skip(333).take(555)).shuffle(0, 40)),
    "bounds in lines": Case(lambda data: data(data.stream("jsonl").map(noise).skip(111).take(800))),
    "bounds in a stream": Case(lambda data: data(data.stream("jsonl.zst").skip(333).take(555), 8)),
    "take after shuffle": Case(lambda data: data(shuffled(data).take(400)), newest=True),
    "skip after shuffle": Case(lambda data: data(shuffled(data).skip(99)), newest=True),
    "add_column": Case(
        lambda data: data(data.stream("lopsided.parquet").add_column("n", list(range(2000)))), newest=True
    ),
    "columns": Case(
        lambda data: data(data.stream("parquet").rename_column("text", "t")).remove_columns("t").select_columns("id")
    ),
    "map and filter": Case(lambda data: data().map(noise).filter(lambda each: random.random() < 0.8).map(noise)),
    "with_indices": Case(lambda data: data().map(lambda _, index: {"index": index}, with_indices=True)),
    "batched map": Case(lambda data: data().map(chunks, batched=True, batch_size=45, remove_columns=["id", "text"])),
    "drop_last_batch": Case(lambda data: data().map(dict, batched=True, batch_size=45, drop_last_batch=True)),
    "repeat": Case(lambda data: data().shuffle(0, 40).map(noise).repeat(3), 32),
    "endless": Case(lambda data: data("lopsided.jsonl.gz").shuffle(0, 40).repeat(None), 32),
    "nested repeats": Case(lambda data: data("lopsided.parquet").repeat(2).shuffle(0, 99).repeat(None), 64),
    "tokenize": Case(tokens),
    "pack": Case(lambda data: tokens(data).pack(70, eos_token_id=0, labels=True, position_ids=True)),
    "pack long": Case(lambda data: tokens(data).pack(5000, eos_token_id=0).shuffle(0, 3).repeat(None), 2, 40),
    "pack endless": Case(lambda data: tokens(data, "jsonl").pack(300, eos_token_id=0).repeat(None), 8),
    "pack whole": Case(lambda data: tokens(data).pack(200, "whole", eos_token_id=0, window=30).repeat(2)),
    "pack default window": Case(lambda data: tokens(data, lanes=1).pack(90, "whole", eos_token_id=0, pad_token_id=1)),
    "concatenate": Case(lambda data: data(concatenated(data))),
    "concatenate shuffled": Case(lambda data: data(concatenated(data)).shuffle(0, 50)),
    "concatenate shuffled bare": Case(lambda data: data(concatenated(data).shuffle(0, None, 50)), newest=True),
    "interleave in turn": interleaved(None, "first_exhausted"),
    "interleave first": interleaved([0.6, 0.4], "first_exhausted"),
    "interleave all": interleaved([0.55, 0.45], "all_exhausted"),
    "interleave once": interleaved([0.3, 0.7], "all_exhausted_without_replacement"),
}
STAGES |= {  # since order 2
    "pack padded": Case(lambda data: tokens(data).pack(700, eos_token_id=0, remainder="pad"), 2),
    "pack as teams": Case(lambda data: tokens(data, lanes=None).pack(8, eos_token_id=0), 64, world_size=3),
    "large files of their own": Case(
        lambda data: data(many_large(data, "large.jsonl"), 2).shuffle(0, 900, 2), 2000, 40
    ),
    "large streams shared": Case(
        lambda data: data(many_large(data, "large.jsonl.gz"), 7).shuffle().repeat(None), 2000, 40
    ),
}
MIXTURES = {
    "mix": Case(lambda data: mixture(data, {"a": 5, "b": 3, "c": 1})),
    "mix buffered": Case(lambda data: mixture(data, {"a": 1, "b": 2}, buffered)),
    "mix scheduled": Case(lambda data: mixture(data, {0: {"a": 1, "b": 0}, 1003: {"a": 1, "b": 3}})),
    "mix nested": Case(lambda data: mix({"x": mixture(data, {"a": 1, "b": 1}), "y": data("csv")}, {"x": 2, "y": 1})),
    "mix packed": Case(
        lambda data: mix({k: tokens(data, k).pack(99, eos_token_id=0) for k in ("csv", "txt")}, {"csv": 1, "txt": 4})
    ),
    "reweighted": reweighted(lambda mixed: mixed, {"a": 9, "b": 1}, {"a": 1, "b": 2, "c": 3}, {"c": 1, "a": 2}),
    "reweighted buffered": reweighted(buffered, {"a": 9, "b": 1}, {"a": 1, "b": 9}, {"a": 1, "b": 0, "c": 1}),
    "reweighted mid-run": reweighted(buffered, {"a": 9, "b": 1}, {"a": 9, "b": 1}, {"a": 1, "b": 9}, batch_size=5),
}
SKIPS = {
    "skipped lines": Case(lambda data: data("damaged.jsonl", on_error="skip").shuffle(0, 40)),
    "skipped in streams": Case(lambda data: data("damaged.jsonl.gz", 8, on_error="skip").shuffle(0, 40)),
    "skipped groups": Case(lambda data: tokens(data, "damaged.parquet", on_error="skip").pack(99, eos_token_id=0), 8),
}
OTHER_DATASETS = {
    "map-style": Case(lambda data: Augmented(300), loader={"shuffle": True, "collate_fn": noisy_list}),
    "map-style on ranks": Case(lambda data: Augmented(300), loader={"shuffle": True, "seed": 3}, world_size=3),
    "weighted sampler": sampled(lambda: torch_data.WeightedRandomSampler(range(300), 300)),
    "sampler's generator": sampled(lambda: torch_data.SubsetRandomSampler(range(300), torch.Generator())),
    "long sampler": sampled(Lottery, 9000, batch_size=200),
    "distributed sampler": sampled(lambda: torch_data.DistributedSampler(range(300), seed=3), world_size=2, gloo=True),
    "batch sampler": Case(lambda data: Augmented(300), 1, loader=lambda: {"batch_sampler": UnevenBatches()}),
    "foreign": Case(lambda data: Stateful()),
    "foreign in workers": Case(lambda data: Stateful(), loader={"num_workers": 2, "collate_fn": noisy_list}),
    "foreign replayed": Case(lambda data: Replayed(), loader={"num_workers": 2}),
    "foreign on ranks": Case(lambda data: Replayed(), loader={"sharded": False}, world_size=2, gloo=True),
    "foreign sharded": Case(lambda data: Replayed(), loader={"sharded": True}, world_size=2, gloo=True),
    "alone": Case(lambda data: data("lopsided.jsonl.gz", None).shuffle(0, 9).map(noise), steps=999, alone=True),
    "alone on a rank": Case(lambda data: data(lanes=None, rank=1, world_size=3).shuffle(), steps=999, alone=True),
}


def sparse(data, lanes=None):
    return data("lopsided.parquet", lanes).filter(lambda each: each["id"] < 200 or each["id"] % 3).shuffle(0, 30)


TWO_RANKS = Case(sparse, 4, 21, world_size=2, gloo=True)
RANKS = {
    "two ranks": Case(sparse, 4, world_size=2, gloo=True, loader={"num_workers": 1}),
    "four ranks": Case(lambda data: tokens(data, lanes=8).pack(64, eos_token_id=0), 4, world_size=4, gloo=True),
    "two ranks then three": Case(sparse, 4, world_size=3, gloo=True, pins_ranks=False, after=TWO_RANKS),
    "two ranks then other batches": Case(sparse, 6, world_size=2, gloo=True, pins_ranks=False, after=TWO_RANKS),
    "two ranks then double batches": Case(sparse, 8, world_size=2, gloo=True, after=TWO_RANKS),
    "ranks without a group": Case(lambda data: mixture(data, {"a": 2, "b": 1}, lanes=None), 8, 90, world_size=3),
    "drop_last": Case(lambda data: sparse(data, 6), 8, world_size=3, loader={"drop_last": True}),
}


@cache  # datasets takes a millisecond for each file
def linked(corpus, name, builder, megabytes=65, columns="id"):
    """Large data of any format, as links to the same files."""
    corpus.stream(name)
    files = sorted((corpus.root / name).iterdir())
    copies = 1 + (megabytes << 20) // sum(file.stat().st_size for file in files)
    links = {corpus.root / f"{name}-{copy:03d}-{file.name}": file for copy in range(copies) for file in files}
    for link, file in links.items():
        if not link.exists():
            link.hardlink_to(file)
    return load_dataset(builder, data_files=list(map(str, links)), split="train", streaming=True).select_columns(
        columns
    )


def large(name, builder, lanes, then=lambda each: each.shuffle(), batch_size=500, steps=30, **options):
    return Case(lambda data: then(data(linked(data.corpus, name, builder, **options), lanes)), batch_size, steps)


def changed(first, second, batch_size=8):
    return Case(second, batch_size, 60, after=Case(first, batch_size, 23), changes=True)


def packed(data, seq_len, source="parquet", **options):
    return tokens(data, source, **options).pack(seq_len, eos_token_id=0)


def two(data):
    return {"a": tokens(data), "b": tokens(data, "jsonl.gz")}


class SavesItself(Augmented):
    """It is a dataset, or a sampler, whose results depend on all that it has done."""

    calls = 0

    def __getitem__(self, index):
        self.calls += 1
        return {"id": index, "calls": self.calls}

    def __iter__(self):
        self.calls += 1
        return iter(random.Random(self.calls).sample(range(self.size), self.size))

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


ORDER_2 = {
    "large parquet": large("large.parquet", "parquet", 3),
    "large parquet unshuffled": large("large.parquet", "parquet", 3, lambda each: each),
    "larger parquet": large("large.parquet", "parquet", 1, lambda each: each.shuffle(0, 300, 1), megabytes=500),
    "largest parquet": large("large.parquet", "parquet", 1, lambda each: each.shuffle(0, 300, 1), megabytes=1500),
    "large parquet on many lanes": large("large.parquet", "parquet", 100, batch_size=20, steps=8, megabytes=700),
    "large short lines": large("short.jsonl", "json", 2, batch_size=3000),
    "large short streams": large("short.jsonl.gz", "json", 2, batch_size=3000),
    "large text": large("large.txt", "text", 2, batch_size=50, columns="text"),
    "large tar": large("large.tar", "webdataset", 2, batch_size=100, columns="cls"),
    "large arrow": large("large.arrow", "arrow", 2),
    "large take": large("large.parquet", "parquet", 3, lambda each: each.shuffle().take(1000).shuffle(1, 50), 50),
    "nearly large parquet": large("large.parquet", "parquet", 3, megabytes=50),
    "an estimated size": Case(lambda data: data(data.stream("large.jsonl.bz2"), 1).shuffle(0, 50), 100, 15),
    "long places": large("long.jsonl", "json", 1, lambda each: each.shuffle(0, 300, 1), 100, megabytes=500),
    "longest places": large("long.jsonl", "json", 1, lambda each: each.shuffle(0, 300, 1), 100, megabytes=1500),
    "large shortest lines": large("ids.jsonl", "json", 1, lambda each: each.shuffle(0, 5000, 1), 1000),
    "large tar on one lane": large("large.tar", "webdataset", 1, batch_size=400, columns="cls"),
    "shared streams": large("large.jsonl.gz", "json", 5, lambda each: each.shuffle(0, 600, 1).repeat(None), 1500),
    "streams on many lanes": large("lopsided.jsonl.gz", "json", 1024, batch_size=20, steps=8),
    "teams of a megabyte": large("many-groups.parquet", "parquet", 64, batch_size=50, steps=8, megabytes=3),
    "pack as teams after a filter": Case(
        lambda data: tokens(data, lanes=None).filter(lambda each: each["id"] % 2).pack(2, eos_token_id=0),
        64,
        world_size=3,
    ),
    "take": Case(lambda data: data().shuffle(0, 40).filter(lambda each: each["id"] % 3).take(300)),
    "skip": Case(lambda data: data().shuffle(0, 40).skip(300).shuffle(1, 30)),
    "exclude": Case(lambda data: data(exclude="part-003.parquet").shuffle(0, 40)),
    "apply": Case(lambda data: data().apply(lambda rows: random.sample(rows, len(rows) // 2), 37)),
    "batch_by_length": Case(lambda data: tokens(data).batch_by_length(900, window=70), 1),
    "pack shifted": Case(lambda data: tokens(data).pack(70, eos_token_id=False, bos_token_id=1, shift=True)),
    "mix by tokens": Case(
        lambda data: mix(two(data), {0: {"a": 3, "b": 1}, 9000: {"a": 1, "b": 2}}, by="tokens").pack(
            99, eos_token_id=0, source_ids=True
        ),
        4,
    ),
    "mix retiring": Case(lambda data: mix(two(data), {"a": 1, "b": 3}, max_passes={"a": 1, "b": 2}), 32),
    "changed length": changed(lambda data: packed(data, 70), lambda data: packed(data, 300)),
    "changed shuffle": changed(lambda data: data().shuffle(0, 40).map(noise), lambda data: data().shuffle(1, 90)),
    "changed files": changed(
        lambda data: packed(data, 70), lambda data: packed(data, 70, exclude="part-003.parquet").repeat(None)
    ),
    "changed into a mixture": changed(tokens, lambda data: mix(two(data), {"a": 1, "b": 1})),
    "own states": Case(lambda data: SavesItself(300), loader=lambda: {"sampler": SavesItself(300)}),
    "own states in workers": Case(lambda data: SavesItself(300), loader={"num_workers": 2, "persistent_workers": True}),
}
FAULTY_IN_FORMAT_2 = {
    "large skip": large("long.jsonl", "json", 3, lambda each: each.shuffle(0, 50).skip(200), 400, steps=99),
    "batches under a shuffle": Case(lambda data: data().map(dict, batched=True, batch_size=20).shuffle(0, 40)),
    "indices after a filter": Case(
        lambda data: data().filter(lambda each: each["id"] % 3).map(lambda _, i: {"index": i}, with_indices=True)
    ),
    "repeat in a mixture": Case(
        lambda data: mix({"a": data().shuffle(0, 40), "b": data("jsonl.gz").repeat(2)}, {"a": 3, "b": 1})
    ),
}


def token_files(data, suffix, **options):
    """Three uneven files of bytes as tokens, with 0 after each document."""
    paths = [data.corpus.root / f"tokens-{number}.{suffix}" for number in range(3)]
    for path, numbers in zip(paths, [range(400), range(400, 420), range(420, 1300)]):
        ids = np.array([token for each in numbers for token in (*row(each)["text"].encode(), 0)], "uint16")
        np.save(path, ids) if suffix == "npy" else ids.tofile(path)
    return shardmark.load_tokens(paths, dtype="uint16", lanes=3, **options).shuffle(1, 70)


SINCE_FORMAT_3 = {
    "bare tokens": Case(lambda data: token_files(data, "bin", eos_token_id=0).pack(99), 8),
    "tokens in an array": Case(lambda data: token_files(data, "npy", eos_token_id=0).pack(99, "whole"), 8),
    "tokens without a separator": Case(lambda data: token_files(data, "bin").pack(99, eos_token_id=False), 8),
    "pack with boundaries": Case(lambda data: tokens(data).pack(99, eos_token_id=0, boundaries=True), 8),
    "pack that truncates": Case(lambda data: tokens(data).pack(99, "whole", eos_token_id=0, overlong="truncate"), 8),
    "training part": Case(lambda data: data().train_test_split(150, seed=1)["train"].shuffle(0, 40)),
    "changed lanes": changed(lambda data: packed(data, 70), lambda data: packed(data, 70, lanes=5)),
}
CASES = FORMATS | DEALS | STAGES | MIXTURES | SKIPS | OTHER_DATASETS | RANKS | ORDER_2 | FAULTY_IN_FORMAT_2
CASES |= SINCE_FORMAT_3
STEPS_OF_SECOND_EPOCH = 12
COUNTS = ("rows", "tokens", "skipped_rows", "skipped_files")


@dataclass
class Trace:
    """What a run gave at each step."""

    batches: list  # a digest of all ranks' batches
    states: list  # the last rank's
    counts: list  # of stats(), on one rank
    rows: list  # that ``rows_of`` named, on all ranks
    earlier_rows: list  # the same, of all steps of the runs that this one came after


def run(case, sources, state=None, steps=None, rows_of=lambda loader, batch: []):
    """Run a case from its start or from a state, on into its second epoch."""
    is_strict = state is not None or not case.changes
    earlier_rows = []
    if state is None and case.after:
        earlier = run(case.after, sources, rows_of=rows_of)
        state, earlier_rows = earlier.states[-1], earlier.earlier_rows + earlier.rows
    dataset = case.build(sources)

    def one_rank(rank):
        loader = dataset if case.alone else make_loader(case, dataset, rank)
        if not is_strict:
            loader.load_state_dict(state, strict=False)
        elif state:
            resumed(loader, state)
        return _steps(loader, steps or case.steps, steps is None, rows_of)

    ranks = on_ranks(case.world_size, one_rank) if case.gloo else list(map(one_rank, range(case.world_size)))
    trace = Trace([], [], [], [], earlier_rows)
    for step in zip(*ranks, strict=True):
        batches, (_, padding, last_state, counts, _) = [batch for batch, *_ in step], step[-1]
        is_short = case.world_size > 1 and len(batches[-1]) < case.batch_size
        if padding or (is_short and case.loader != {"sharded": True}):
            batches, padding = _as_whole_batches(batches, padding, case.batch_size)
        if not case.pins_ranks:
            samples = [json.dumps(sample) for batch in batches for sample in batch]
            batches = sorted(samples[: len(samples) - padding])
        trace.batches.append(hashlib.blake2b(json.dumps(batches).encode(), digest_size=3).hexdigest())
        trace.states.append(last_state)
        trace.counts.append(counts if case.world_size == 1 else None)
        trace.rows.append([each for *_, rows in step for each in rows])
    return trace


def _as_whole_batches(batches, padding, batch_size):
    """A last step as formats 1 and 2 laid it out: its samples in whole batches, which repeats filled up."""
    samples = [sample for batch in batches for sample in batch]
    real = samples[: len(samples) - padding]
    whole = [(real[at : at + batch_size] * batch_size)[:batch_size] for at in range(0, len(real), batch_size)]
    return [whole[rank % len(whole)] for rank in range(len(batches))], len(batches) * batch_size - len(real)


def make_loader(case, dataset, rank):
    options = {"collate_fn": list} | (case.loader() if callable(case.loader) else case.loader)
    if case.world_size > 1 and not case.gloo:
        options |= {"rank": rank, "world_size": case.world_size}
    return StatefulDataLoader(dataset, case.batch_size, **options)


def _steps(loader, steps, bounded, rows_of):
    log, is_loader = [], isinstance(loader, StatefulDataLoader)
    while True:
        for batch in loader:
            counts = [loader.stats()[name] for name in COUNTS] if is_loader else None
            padding = loader.padding if is_loader else 0
            log.append((plain(batch), padding, saved(loader), counts, rows_of(loader, batch)))
            if len(log) == steps:
                return log
        assert log or saved(loader)["epoch"] < 3, "there is no data"
        steps = min(steps, len(log) + STEPS_OF_SECOND_EPOCH) if bounded else steps
