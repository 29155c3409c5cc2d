"""The steps of which programs are made. Each knows how a user writes it, and what it means without shardmark."""

from dataclasses import dataclass

from datasets import Dataset, IterableDataset, Value, concatenate_datasets, interleave_datasets
from model_files import EOS, PAD, row_from_words, tokens_of
from support import noise

from shardmark import StatefulIterableDataset, mix


class Step:
    def add_to(self, data):
        """Add the step to a stream of datasets or to a recipe."""
        raise NotImplementedError

    def add_plainly(self, stream):
        """Add the step's meaning to a stream of datasets."""
        return self.add_to(stream)


def stream_of(rows):
    if not rows:  # which to_iterable_dataset refuses
        return IterableDataset.from_generator(_no_rows)
    return Dataset.from_list(rows).to_iterable_dataset()


def _no_rows():
    yield from ()


# These steps give the same rows in whatever order their input comes.


@dataclass(frozen=True)
class Map(Step):
    def add_to(self, data):
        return data.map(lambda row: {"text": row["text"] + "x"})


@dataclass(frozen=True)
class BatchedMap(Step):
    batch_size: int

    def add_to(self, data):
        def shout(batch):
            return {"text": [text.upper() for text in batch["text"]]}

        return data.map(shout, batched=True, batch_size=self.batch_size)


@dataclass(frozen=True)
class AddNoise(Step):
    """Adds the column ``noise``, from the global generators of random, numpy and torch."""

    def add_to(self, data):
        return data.map(noise)


@dataclass(frozen=True)
class Filter(Step):
    """Keeps some of each ``period`` consecutive rows. With a long period, whole files are left out."""

    kept: int
    period: int
    batched: bool = False

    def add_to(self, data):
        def keeps(row_id):
            return row_id % self.period < self.kept

        if self.batched:
            return data.filter(lambda batch: [keeps(row_id) for row_id in batch["id"]], batched=True, batch_size=20)
        return data.filter(lambda row: keeps(row["id"]))


@dataclass(frozen=True)
class SplitRows(Step):
    """A batched map that changes the number of rows: it cuts each into pieces of three words."""

    batch_size: int

    def add_to(self, data):
        def split(batch):
            return _columns([piece for text in batch["text"] for piece in _cut(text.split(), 3)])

        return data.map(split, batched=True, batch_size=self.batch_size)


@dataclass(frozen=True)
class Apply(Step):
    """Reverses each buffer, and leaves out one row in five."""

    buffer_size: int

    def add_to(self, data):
        return data.apply(self._function, self.buffer_size)

    def add_plainly(self, stream):
        return stream_of(self._function(list(stream)))

    @staticmethod
    def _function(rows):
        return [row for row in reversed(rows) if row["id"] % 5]


@dataclass(frozen=True)
class ChangeColumns(Step):
    """Does something to the column ``label``, which no function reads."""

    how: str

    def add_to(self, data):
        match self.how:
            case "rename":
                return data.rename_column("label", "topic")
            case "remove":
                return data.remove_columns("label")
            case "select":
                return data.select_columns(["id", "text"])
            case "cast":
                return data.cast_column("label", Value("string"))
        raise ValueError(self.how)

    def add_plainly(self, stream):
        """datasets can cast only a stream whose features it knows, and after a filter its cast changes no value."""
        if self.how == "cast":
            return stream.map(lambda row: {"label": str(row["label"])})
        return self.add_to(stream)


@dataclass(frozen=True)
class Shuffle(Step):
    seed: int
    buffer_size: int

    def add_to(self, data):
        is_bare = not self.seed and isinstance(data, StatefulIterableDataset)  # it then follows the loader's seed
        return data.shuffle(seed=None if is_bare else self.seed, buffer_size=self.buffer_size)


@dataclass(frozen=True)
class Repeat(Step):
    times: int | None

    def add_to(self, data):
        return data.repeat(self.times)


# What these steps give depends on the order of their input.


@dataclass(frozen=True)
class Take(Step):
    rows: int

    def add_to(self, data):
        return data.take(self.rows)


@dataclass(frozen=True)
class Skip(Step):
    rows: int

    def add_to(self, data):
        return data.skip(self.rows)


@dataclass(frozen=True)
class Split(Step):
    """One part of ``train_test_split``. Which rows it has is shardmark's choice, and only their number is known."""

    rows: int
    part: str

    def add_to(self, data):
        return data.train_test_split(self.rows, seed=1)[self.part]

    def add_plainly(self, stream):
        return stream.take(self.rows) if self.part == "test" else stream.skip(self.rows)


@dataclass(frozen=True)
class AddIndex(Step):
    """Adds the column ``index``."""

    def add_to(self, data):
        return data.map(lambda _, index: {"index": index}, with_indices=True)


@dataclass(frozen=True)
class FilterByIndex(Step):
    def add_to(self, data):
        return data.filter(lambda _, index: index % 4 > 0, with_indices=True)


@dataclass(frozen=True)
class AddPrevious(Step):
    """Adds the column ``previous``: the id of the row before it in the function's batch, or its own for the first."""

    batch_size: int

    def add_to(self, data):
        def add_previous(batch):
            return {"previous": batch["id"][:1] + batch["id"][:-1]}

        return data.map(add_previous, batched=True, batch_size=self.batch_size)


@dataclass(frozen=True)
class GroupTexts(Step):
    """Joins a batch's texts and cuts them into rows of ten words, as transformers' examples do. It drops no word."""

    batch_size: int

    def add_to(self, data):
        def group(batch):
            return _columns(_cut(" ".join(batch["text"]).split(), 10))

        return data.map(group, batched=True, batch_size=self.batch_size)


# These steps make and arrange tokens. Only a recipe has them.


@dataclass(frozen=True)
class Tokenize(Step):
    how: object = None  # another function that adds it to a recipe

    def add_to(self, data):
        return self.how(data) if self.how else data.tokenize(tokens_of)

    def add_plainly(self, stream):
        return stream.map(lambda row: {"input_ids": tokens_of(row["text"])}, remove_columns="text")


@dataclass(frozen=True)
class Pack(Step):
    seq_len: int
    mode: str = "concat"
    remainder: str = "drop"
    overlong: str = "split"
    boundaries: bool = False

    @property
    def drops_tokens(self):
        return self.mode == "concat" and self.remainder == "drop"

    def add_to(self, data):
        options = {"remainder": self.remainder, "overlong": self.overlong, "boundaries": self.boundaries}
        return data.pack(self.seq_len, self.mode, eos_token_id=EOS, pad_token_id=PAD, window=8, **options)

    def add_plainly(self, stream):
        """The answer is compared token by token, so it need not be cut into sequences."""
        most = self.seq_len if self.overlong == "truncate" else None
        documents = stream.map(lambda row: {"input_ids": [*row["input_ids"], EOS][:most]})
        return (
            documents.filter(lambda row: len(row["input_ids"]) <= self.seq_len)
            if self.overlong == "drop"
            else documents
        )


@dataclass(frozen=True)
class BatchByLength(Step):
    max_tokens: int
    window: int

    def add_to(self, data):
        return data.batch_by_length(self.max_tokens, window=self.window, pad_token_id=PAD)

    def add_plainly(self, stream):
        """The batches are taken apart before they are compared."""
        return stream


# These combine several branches, which they are given in a dict by name.


@dataclass(frozen=True)
class Concatenate(Step):
    def add_to(self, data):
        return concatenate_datasets(list(data.values()))


@dataclass(frozen=True)
class Interleave(Step):
    strategy: str
    weights: tuple[int, ...] | None = None  # without them, the branches take turns

    def add_to(self, data):
        probabilities = self.weights and [weight / sum(self.weights) for weight in self.weights]
        return interleave_datasets(list(data.values()), probabilities, seed=0, stopping_strategy=self.strategy)


@dataclass(frozen=True)
class Mix(Step):
    by: str
    weights: tuple[int, ...]
    max_passes: tuple[int | None, ...]

    def add_to(self, data):
        max_passes = {name: passes for name, passes in zip(data, self.max_passes) if passes}
        return mix(data, dict(zip(data, self.weights)), by=self.by, max_passes=max_passes)

    def add_plainly(self, stream):
        """Weights decide only the order. Of a branch that never retires, this gives one pass."""
        rows = []
        for branch, passes in zip(stream.values(), self.max_passes):
            rows += list(branch) * (passes or 1)
        return stream_of(rows)


def _cut(words, length):
    return [row_from_words(words[start : start + length]) for start in range(0, len(words), length)]


def _columns(rows):
    return {name: [row[name] for row in rows] for name in ("id", "label", "text")}
