"""The recipe that users build: a stream, and what is done to it. Each method checks its arguments and adds a node."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, Literal, SupportsInt

import datasets
import torch
from datasets.formatting import get_format_type_from_alias
from torch.utils.data import IterableDataset, get_worker_info

from shardmark.checkpoint.encoding import dump_state
from shardmark.checkpoint.plan import MAX_LANES
from shardmark.distributed.ranks import DataRank, given_rank
from shardmark.errors import agreed, printable, whole_number
from shardmark.hf.translate import stream_of, translate
from shardmark.hf.tree import epoch_of, has_loaded_state, node_split
from shardmark.loader.recipe_adapter import Definition, SampleAdapter
from shardmark.order.layout import Shuffling
from shardmark.pipeline.lane import FaultPolicy
from shardmark.pipeline.node import AnyNode, Node
from shardmark.runtime.adapter import Settings
from shardmark.runtime.length import Length
from shardmark.runtime.loop import Hooks, Loop
from shardmark.sources.patterns import exclude_files, note_added_files
from shardmark.sources.token_files import TokenFiles
from shardmark.splitting import split
from shardmark.stages import columns
from shardmark.stages.batch_by_length import BatchByLength
from shardmark.stages.chats import TokenizeChats, holds_chats
from shardmark.stages.format import Format, Formatting, Reformat, row_format
from shardmark.stages.pack import pack
from shardmark.stages.pack_options import Packing
from shardmark.stages.repeat import Repeat
from shardmark.stages.shuffle import Shuffle
from shardmark.stages.slice import Slice
from shardmark.stages.tokenize import Tokenize, special_id
from shardmark.stages.transform import Transform
from shardmark.stages.transform_call import Call
from shardmark.storage.cache import DiskCache

Names = str | Sequence[str]
OnError = Literal["raise", "skip"]


class StatefulIterableDataset(IterableDataset[Any]):
    """A *recipe*: a stream and what is done to it, with one order and an exact resume. Each method returns a new one.

    Give it to a `StatefulDataLoader`. Alone or in another loader it splits by worker, and by rank only if told to.

    Args:
        source: A stream from `load_dataset(streaming=True)`, with whatever is chained onto it. Or a
            `datasets.Dataset`.
        lanes: The number of independent streams into which the data is dealt. They decide the order, and not the
            rows. The default is 8 a rank, or 1 for a large unshuffled stream that a single process reads. Pin it to get
            the same order from fresh starts on different world sizes. A saved run takes another with `strict=False`.
        on_error: `"skip"` passes over bad rows and corrupt files, and counts them.
        rank: This process's data rank.
        world_size: The number of data ranks. Give it together with `rank`.
        max_skipped: More faults than this in one epoch raise, even with `on_error="skip"`.
        retry_seconds: A read fails after so long without progress.
        cache_dir: A folder in which fetched bytes are kept, for all processes that name it.
        cache_size: Its limit, in bytes or as text.
        exclude: Files to leave out, by name, by an end of their path, or by a glob.
        added: Files that a saved state lacks, named in the same way. With `strict=False` they join the rest of the
            pass. Those that sort after all others need not be named, and old entries can stay.

    Example:
        ```python
        data = StatefulIterableDataset(stream).shuffle(seed=0).tokenize(tokenizer).pack(64).repeat(None)
        ```
    """

    _shared_epoch: "_SharedEpoch | None"

    def __init__(
        self,
        source: Any,
        *,
        lanes: int | None = None,
        on_error: OnError = "raise",
        rank: int | None = None,
        world_size: int | None = None,
        max_skipped: int = 1000,
        retry_seconds: float = 600,
        cache_dir: "str | os.PathLike[str] | None" = None,
        cache_size: int | str = "100GB",
        exclude: Names = (),
        added: Names = (),
    ) -> None:
        skips = _skips(on_error)
        if not retry_seconds >= 0:
            raise ValueError(f"retry_seconds must not be negative, and is {retry_seconds!r}.")
        self._lanes = checked_lanes(lanes)
        self._format: str | None = None  # of with_format
        self._length: Length | None = None  # of with_length
        self._rank = given_rank(rank, world_size)
        if isinstance(source, datasets.Dataset):
            source = stream_of(source)
        self._epoch_of_stream: SupportsInt = 0
        policy = FaultPolicy(skips, whole_number("max_skipped", max_skipped, 0), retry_seconds)
        cache = None if cache_dir is None else DiskCache(cache_dir, cache_size)
        if isinstance(source, datasets.IterableDataset):
            refuse_loaded_state(source)
            self._epoch_of_stream = epoch_of(source)
            self._rank = agreed("rank and world size", self._rank, node_split(source))
            source = translate(source, policy, cache, _patterns(exclude), _patterns(added))
        elif isinstance(source, TokenFiles):
            source = source.as_source(policy, cache)
            exclude_files([source], _patterns(exclude))
            note_added_files([source], _patterns(added))
        elif not isinstance(source, Node):
            pick = " Pick a split." if isinstance(source, Mapping) else ""
            raise TypeError(
                f"The source must be a stream or a Dataset of datasets, and is a {type(source).__name__}.{pick} "
                "StatefulDataLoader takes other datasets directly."
            )
        self._start_with(source)

    @property
    def features(self) -> datasets.Features | None:
        """The types of the columns. As in datasets, they are `None` after a `map` that is not given `features=`.

        Example:
            ```python
            has_text = "text" in (web.features or ())
            ```
        """
        features = self._node.features
        return None if features is None else datasets.Features(features)

    @property
    def column_names(self) -> list[str] | None:
        """The names of the columns, or `None` if the features are unknown.

        Example:
            ```python
            names = web.column_names
            ```
        """
        features = self._node.features
        return None if features is None else list(features)

    def __repr__(self) -> str:
        lines = [f"features: {self.column_names or 'Unknown'}", f"steps: {' > '.join(self._node.describe())}"]
        lines += [f"lanes: {self._lanes}"] * bool(self._lanes)
        return "StatefulIterableDataset({\n" + ",\n".join(f"    {printable(line)}" for line in lines) + "\n})"

    def shuffle(
        self, seed: int | None = None, buffer_size: int = 1000, spread: int | None = None
    ) -> "StatefulIterableDataset":
        """Shuffle, anew in each epoch and pass.

        Args:
            seed: The same on every rank. By default it is the loader's. It is 0 without a `StatefulDataLoader`, and
                before `take`, `skip` and `train_test_split`, whose rows must not depend on a loader.
            buffer_size: The rows that each lane shuffles at a time. A rank has 8 lanes by default. If the default of
                1,000 rows would take over 32 MB, a lane holds fewer, down to an eighth.
            spread: How many places in the data a lane reads side by side. By default it is 10, or what fits in memory.

        Example:
            ```python
            shuffled = web.shuffle(seed=0, buffer_size=2000)
            ```
        """
        places = None if spread is None else whole_number("spread", spread)
        own_seed = 0 if seed is None else whole_number("seed", seed, 0)
        shuffling = Shuffling(own_seed, whole_number("buffer_size", buffer_size), places)
        return self._then(Shuffle(self._node, shuffling, is_bare=seed is None))

    def map(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        input_columns: Names | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        drop_last_batch: bool = False,
        remove_columns: Names | None = None,
        features: Any = None,
        fn_kwargs: Mapping[str, Any] | None = None,
        *,
        on_error: OnError = "raise",
    ) -> "StatefulIterableDataset":
        """Change rows with a function, as in datasets. Random numbers that it draws from the global generators resume.

        Args:
            function: Takes a row and returns the columns to add or replace. It may be async.
            with_indices: Also give it each row's number, as datasets counts them in one process.
            input_columns: Give it these columns as arguments, and not the row.
            batched: Give it a dict of lists.
            batch_size: The rows in such a batch.
            drop_last_batch: Leave out a short last batch.
            remove_columns: Columns to drop afterwards.
            features: The types to cast the result to.
            fn_kwargs: Further arguments of the function.
            on_error: With `"skip"`, a row on which the function raises is logged, counted and left out.

        Example:
            ```python
            lowered = web.map(lambda row: {"text": row["text"].lower()})
            ```
        """
        removed = columns.listed(remove_columns or [])
        node: AnyNode = columns.remove(self._node, removed)
        if function is not None:
            call = Call(
                function,
                with_indices=with_indices,
                input_columns=input_columns and columns.listed(input_columns),
                batched=batched,
                batch_size=batch_size,
                drop_last_batch=drop_last_batch,
                remove_columns=removed,
                fn_kwargs=fn_kwargs or {},
                kind=self._format,
                skips_errors=_skips(on_error),
            )
            node = Transform(self._node, call)
        return self._then(self._formatted(node if features is None else Format(node, Formatting(features))))

    def filter(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        input_columns: Names | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        fn_kwargs: Mapping[str, Any] | None = None,
        *,
        on_error: OnError = "raise",
    ) -> "StatefulIterableDataset":
        """Keep some rows, as in datasets.

        Args:
            function: Takes a row and says whether to keep it. It may be async.
            with_indices: Also give it each row's number, as datasets counts them in one process.
            input_columns: Give it these columns as arguments, and not the row.
            batched: Give it a dict of lists.
            batch_size: The rows in such a batch.
            fn_kwargs: Further arguments of the function.
            on_error: With `"skip"`, a row on which the function raises is logged, counted and left out.

        Example:
            ```python
            long = web.filter(lambda row: len(row["text"]) > 200)
            ```
        """
        if function is None:
            return self._then(self._node)
        call = Call(
            function,
            filters=True,
            with_indices=with_indices,
            input_columns=input_columns and columns.listed(input_columns),
            batched=batched,
            batch_size=batch_size,
            fn_kwargs=fn_kwargs or {},
            kind=self._format,
            skips_errors=_skips(on_error),
        )
        return self._then(self._formatted(Transform(self._node, call)))

    def apply(
        self, function: Callable[[list[Any]], Iterable[Any]], buffer_size: int = 1000
    ) -> "StatefulIterableDataset":
        """Add a stage of your own. It resumes exactly, as long as the function keeps nothing from one call to the next.

        Rows that are handed back keep their origins. If any is new, all get those of the whole buffer.

        Args:
            function: Takes a list of rows, and returns or yields any rows.
            buffer_size: The rows in that list.

        Example:
            ```python
            unique = web.apply(lambda rows: {row["text"]: row for row in rows}.values(), buffer_size=5000)
            ```
        """
        call = Call(function, batched=True, batch_size=whole_number("buffer_size", buffer_size), takes_rows=True)
        return self._then(self._formatted(Transform(self._node, call)))

    def batch(self, batch_size: int, drop_last_batch: bool = False) -> "StatefulIterableDataset":
        """Make each sample a dict of lists, of so many consecutive rows.

        Args:
            batch_size: The rows in a sample. On large data, the last sample of a part of a file can have fewer.
            drop_last_batch: Leave out a short last sample. Before any shuffle, that needs the rows in one piece.

        Example:
            ```python
            neighbours = web.batch(8)
            ```
        """
        size = whole_number("batch_size", batch_size)
        call = Call(_as_one_row, batched=True, batch_size=size, drop_last_batch=drop_last_batch)
        node = Transform(self._node, replace(call, kind=row_format(self._format)))
        node.declared_features = {name: datasets.List(each) for name, each in (self._node.features or {}).items()}
        return self._then(node)

    def select_columns(self, column_names: Names) -> "StatefulIterableDataset":
        """Keep some columns. The others are not read, unless a function before this may need them.

        Args:
            column_names: One name or several.

        Example:
            ```python
            texts = web.select_columns("text")
            ```
        """
        return self._then(columns.select(self._node, column_names))

    def remove_columns(self, column_names: Names) -> "StatefulIterableDataset":
        """Drop some columns.

        Args:
            column_names: One name or several.

        Example:
            ```python
            texts = web.remove_columns(["id"])
            ```
        """
        return self._then(columns.remove(self._node, column_names))

    def rename_column(self, original_column_name: str, new_column_name: str) -> "StatefulIterableDataset":
        """Give a column another name.

        Args:
            original_column_name: The name that it has.
            new_column_name: The name that it gets.

        Example:
            ```python
            renamed = web.rename_column("text", "content")
            ```
        """
        return self.rename_columns({original_column_name: new_column_name})

    def rename_columns(self, column_mapping: Mapping[str, str]) -> "StatefulIterableDataset":
        """Give several columns other names.

        Args:
            column_mapping: The new name for each old one.

        Example:
            ```python
            renamed = web.rename_columns({"text": "content", "id": "number"})
            ```
        """
        return self._then(columns.rename(self._node, dict(column_mapping)))

    def cast_column(self, column: str, feature: Any) -> "StatefulIterableDataset":
        """Give a column another type.

        Args:
            column: Its name.
            feature: A feature of datasets, such as `Audio(sampling_rate=16_000)`.

        Example:
            ```python
            cast = web.cast_column("id", datasets.Value("string"))
            ```
        """
        return self._then(Reformat(self._node, {column: feature}, None, sets_kind=False))

    def with_format(self, type: str | None = None) -> "StatefulIterableDataset":
        """Choose the form in which values reach you and your later functions.

        Args:
            type: `"torch"` or `"numpy"` gives arrays. With `"arrow"` or `"pandas"`, functions get tables, and samples
                stay dicts.

        Example:
            ```python
            tensors = web.with_format("torch")
            ```
        """
        recipe = copy.copy(self)
        recipe._format = get_format_type_from_alias(type)
        return recipe._then(Reformat(self._node, {}, row_format(recipe._format), sets_kind=True))

    def take(self, n: int) -> "StatefulIterableDataset":
        """Keep some samples, the same ones in each epoch.

        They are the first that a single lane gives, so `take` and `skip` of one recipe stay apart on any cluster.
        After a shuffle or a filter, each process reads all of these rows.

        Args:
            n: How many, on all ranks together.

        Example:
            ```python
            validation, training = web.take(100), web.skip(100).shuffle()
            ```
        """
        count = whole_number("n", n, 0)
        return self._then(self._node.limited(0, count) or Slice(self._node, count, takes=True))

    def skip(self, n: int) -> "StatefulIterableDataset":
        """Leave out the samples that `take` keeps. Shuffle after this, for a new order in each epoch.

        Args:
            n: How many, on all ranks together.

        Example:
            ```python
            training = web.skip(100).shuffle()
            ```
        """
        count = whole_number("n", n, 0)
        return self._then(self._node.limited(count, None) or Slice(self._node, count, takes=False))

    def train_test_split(self, test_size: int | float, seed: int = 0) -> dict[str, "StatefulIterableDataset"]:
        """Hold out rows from all over the data. They are the same on any lanes, in any epoch and under any later stage.

        The test part gives the same batches each time. Of large data it reads 20 places, each from a random row group
        or line on, or from the top of a compressed file. The training part keeps its order, so shuffle it.
        Split before `repeat` and `mix`: data in which rows come more than once is refused.

        Args:
            test_size: A number of rows, or a fraction. For a fraction the rows are counted now. Their number is
                estimated if the data has over 64 MB and neither parquet footers nor a dataset card tell it.
            seed: Picks the rows.

        Returns:
            The parts under `"train"` and `"test"`.

        Example:
            ```python
            parts = web.train_test_split(100, seed=0)
            training, validation = parts["train"].shuffle(), parts["test"]
            ```
        """
        train, test = split(self._node, test_size, whole_number("seed", seed, 0))
        return {"train": self._then(train), "test": self._then(test)}

    def repeat(self, num_times: int | None) -> "StatefulIterableDataset":
        """Make an epoch of several passes over the data. A shuffle before it is new in each pass.

        Args:
            num_times: The number of passes, or `None` for no end.

        Example:
            ```python
            endless = web.shuffle().repeat(None)
            ```
        """
        return self._then(Repeat(self._node, None if num_times is None else whole_number("num_times", num_times, 0)))

    def tokenize(self, tokenizer: Any, column: str = "text", *, fast: bool = True) -> "StatefulIterableDataset":
        """Replace a column of text with `input_ids`, as `tokenizer(text)` gives them.

        A column of messages goes through the chat template, with the row's `tools` and `chat_template_kwargs`. Each
        row then also gets `labels`, which are -100 except on the assistant's turns and the tokens that end them.

        Args:
            tokenizer: One of transformers, tokenizers, tiktoken or SentencePiece, or a function from text to ids.
            column: The column with the text or the messages. If its type is unknown, `"messages"` means chats.
            fast: Let a faster encoder do the work, if one is installed and agrees with the tokenizer.

        Example:
            ```python
            tokenized = web.tokenize(tokenizer)
            ```
        """
        if holds_chats(self._node, column):
            return self._then(TokenizeChats(self._node, tokenizer, column))
        return self._then(Tokenize(self._node, tokenizer, column, fast))

    def pack(
        self,
        seq_len: int,
        mode: Literal["concat", "whole"] = "concat",
        *,
        boundaries: bool = False,
        overlong: Literal["split", "truncate", "drop"] | None = None,
        position_ids: bool = False,
        labels: bool = False,
        eos_token_id: int | Literal[False] | None = None,
        pad_token_id: int | None = None,
        columns: Sequence[str] | None = None,
        window: int = 256,
        remainder: Literal["drop", "pad"] = "drop",
        bos_token_id: int | None = None,
        shift: bool = False,
        source_ids: bool = False,
    ) -> "StatefulIterableDataset":
        """Pack `input_ids` into tensors of one length, with EOS after each document.

        Tokens whose `attention_mask` is 0 are left out.

        Args:
            seq_len: That length.
            mode: `"concat"` joins documents end to end. `"whole"` fits them into sequences, pads, and turns `labels`
                on to mask the padding. Chats are always packed whole.
            boundaries: Keep documents apart in `model(**batch)`. It turns `position_ids` and `labels` on, and a
                `StatefulDataLoader` adds `cu_seq_lens_q`, `cu_seq_lens_k`, `max_length_q`, `max_length_k`, `seq_idx`
                and `use_cache=False` to each batch.
            overlong: What becomes of a document of over `seq_len` tokens: `"split"`, the default, or `"truncate"` or
                `"drop"`, which `stats()` counts. With chats there is no default, and such a row is a bad row.
            position_ids: Add positions that restart at each document and each sequence. In a plain loop they do not
                keep documents apart by themselves; see `boundaries`.
            labels: Add `input_ids`, or your `labels` column, with -100 on padding and on each document's first token.
            eos_token_id: By default the tokenizer's. A document that ends with it gets no second one. `False` puts
                nothing between documents, and is the default if all are chats.
            pad_token_id: By default the tokenizer's, or else the EOS.
            columns: Other columns with a number for each token, to pack alongside. By default these are `labels` and
                every list as long as the ids in most rows, except `attention_mask`. A row in which one has another
                length is a bad row. EOS repeats the last token's value, and padding is 0. Unless you name the columns,
                one that holds images or sounds is an error.
            window: The sequences into which `"whole"` fits documents at a time. The default is lowered where it would
                hold over 8 million tokens.
            remainder: `"drop"` counts the last tokens of an epoch in `stats()`. `"pad"` makes a sequence of them, and
                turns `labels` on to mask the padding.
            bos_token_id: Goes in front of each document that does not begin with it.
            shift: Give `labels` as the next tokens, also at a sequence's end. With `position_ids` or `"whole"`, a
                document's last label is -100.
            source_ids: Add for each token where its source stands among a mixture's sorted names; -1 on padding.

        Example:
            ```python
            packed = web.tokenize(tokenizer).pack(128, boundaries=True)
            ```
        """
        if overlong not in (None, "split", "truncate", "drop"):
            raise ValueError(f'overlong must be "split", "truncate" or "drop", not {overlong!r}.')
        if mode not in ("concat", "whole"):
            raise ValueError(f'mode must be "concat" or "whole", not {mode!r}.')
        if remainder not in ("drop", "pad"):
            raise ValueError(f'remainder must be "drop" or "pad", not {remainder!r}.')
        packing = Packing(
            seq_len=whole_number("seq_len", seq_len),
            mode=mode,
            eos_token_id=eos_token_id,
            pad_token_id=pad_token_id,
            position_ids=position_ids,
            labels=labels,
            columns=[columns] if isinstance(columns, str) else columns,
            window=whole_number("window", window),
            remainder=remainder,
            bos_token_id=None if bos_token_id is None else whole_number("bos_token_id", bos_token_id, 0),
            shift=shift,
            source_ids=source_ids,
            boundaries=boundaries,
            overlong=overlong,
        )
        return self._then(pack(self._node, packing))

    def batch_by_length(
        self, max_tokens: int, column: str = "input_ids", window: int = 1000, *, pad_token_id: int | None = None
    ) -> "StatefulIterableDataset":
        """Make padded batches of samples that are alike in length, with an `attention_mask`.

        Args:
            max_tokens: The limit of a batch, padding included. A longer sample is a bad row.
            column: The column whose length counts.
            window: The samples that are sorted at a time. Batches are split until under 5% of them is padding, so a
                larger window gives fuller ones.
            pad_token_id: By default the tokenizer's pad token, or its EOS, or 0.

        Example:
            ```python
            batches = StatefulDataLoader(web.tokenize(tokenizer).batch_by_length(4096), batch_size=None)
            ```
        """
        pads = (pad_token_id, special_id(self._node, "pad_token_id"), special_id(self._node, "eos_token_id"), 0)
        pad = next(each for each in pads if each is not None)
        max_tokens, window = whole_number("max_tokens", max_tokens), whole_number("window", window)
        return self._then(BatchByLength(self._node, max_tokens, column, window, pad))

    def with_length(self, n: int | None = None) -> "StatefulIterableDataset":
        """Give the recipe and its loader a `len`. Later stages keep it, unless they can change the number of samples.

        Args:
            n: The samples of an epoch, on all ranks together. A wrong number raises `DataError` at the epoch's end.
                Without it, parquet footers or the dataset card tell, if each row is one sample. Otherwise
                each rank counts in one pass, and an epoch that turns out longer or shorter warns.

        Example:
            ```python
            steps = len(StatefulDataLoader(web.shuffle().with_length(), batch_size=8))
            ```
        """
        if self._node.endless:
            raise ValueError("An endless stream has no length. Leave repeat(None) out, and train for some epochs.")
        recipe = self._then(self._node)
        recipe.__class__ = _SizedDataset
        recipe._length = Length(None if n is None else whole_number("n", n, 0))
        return recipe

    def set_epoch(self, epoch: int) -> None:
        """Pick the next pass, also for a `StatefulDataLoader` over it. Another loader's workers need it to reshuffle.

        Args:
            epoch: Counted from 0.

        Example:
            ```python
            web.set_epoch(1)
            ```
        """
        self._loop.progress.set_epoch(epoch)
        self._shared_epoch = self._shared_epoch or _SharedEpoch()
        self._shared_epoch.announce(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position of this dataset's own iteration.

        Raises:
            RuntimeError: A `StatefulDataLoader` is reading it, and has the position.

        Example:
            ```python
            own_state = web.state_dict()
            ```
        """
        if self._is_read_by_loader:
            raise RuntimeError(
                "A StatefulDataLoader reads this dataset, and has the position. "
                "Use loader.state_dict() and loader.load_state_dict()."
            )
        progress = self._loop.progress
        if get_worker_info() and progress.finished:  # the epoch goes on in the other workers
            return dump_state(progress.finished)
        return progress.save(lambda: self._adapter().fresh())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on with this dataset's own iteration.

        Args:
            state: What `state_dict` returned, with the same rank and worker.

        Example:
            ```python
            web.load_state_dict(web.state_dict())
            ```
        """
        self._loop.load(self._adapter(), state)
        self._is_read_by_loader = False

    def __iter__(self) -> Iterator[Any]:
        self._is_read_by_loader = False
        progress = self._loop.progress
        if self._shared_epoch and (epoch := self._shared_epoch.take_news()) is not None:
            progress.set_epoch(epoch)
        progress.begin(uses_up_epoch=bool(get_worker_info()))
        return self._samples()

    def _samples(self) -> Iterator[Any]:
        overtaken = "The dataset was moved or iterated again while this loop was running."
        hooks = Hooks(self._adapter, overtaken, follows_moves=False)
        yield from self._loop.batches(self._loop.take_over(), hooks)

    def _adapter(self) -> SampleAdapter:
        info = get_worker_info()
        worker = (info.id, info.num_workers) if info else (0, 1)
        settings = Settings(DataRank(*self._rank)) if self._rank else Settings()
        return SampleAdapter(self._definition(), settings, worker)

    def _definition(self) -> Definition:
        return Definition(self._node, self._lanes, self._length)

    def _formatted(self, node: AnyNode) -> AnyNode:
        """What a function returns is formatted too."""
        return Reformat(node, {}, row_format(self._format), sets_kind=True) if row_format(self._format) else node

    def _then(self, node: AnyNode) -> "StatefulIterableDataset":
        recipe = copy.copy(self)
        recipe._start_with(node)
        added = takewhile(lambda each: each is not self._node, node.main_line())
        if self._length and not all(each.keeps_count for each in added):
            recipe.__class__, recipe._length = StatefulIterableDataset, None
        return recipe

    def _start_with(self, node: AnyNode) -> None:
        self._node = node
        self._loop = Loop(node.endless)
        self._shared_epoch = None
        self._is_read_by_loader = False

    def _read_epoch(self) -> tuple[int, int]:
        """The number of calls of ``set_epoch``, and the last epoch that it or the stream's was given."""
        return self._shared_epoch.read() if self._shared_epoch else (0, int(self._epoch_of_stream))


class _SizedDataset(StatefulIterableDataset):
    """A class of its own, since frameworks take the mere presence of ``__len__`` for a length."""

    def __len__(self) -> int:
        adapter = self._adapter()
        return adapter.count_samples(lambda: self._loop.progress.current(adapter.fresh))


class _SharedEpoch:
    """Carries ``set_epoch`` to the copies of a dataset in another loader's persistent workers."""

    def __init__(self) -> None:
        self._calls_and_epoch = torch.zeros(2, dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]
        self._calls_seen = 0

    def announce(self, epoch: int) -> None:
        self._calls_seen += 1
        self._calls_and_epoch[:] = torch.tensor([self._calls_seen, epoch])

    def read(self) -> tuple[int, int]:
        calls, epoch = self._calls_and_epoch.tolist()
        return calls, epoch

    def take_news(self) -> int | None:
        """The epoch, if this copy has not seen the last call."""
        calls, epoch = self.read()
        is_new = calls != self._calls_seen
        self._calls_seen = calls
        return epoch if is_new else None


def _as_one_row(batch: dict[str, Any]) -> dict[str, Any]:
    return {name: [values] for name, values in batch.items()}


def checked_lanes(lanes: int | None) -> int | None:
    if lanes is not None and whole_number("lanes", lanes) > MAX_LANES:
        raise ValueError(f"lanes must be at most {MAX_LANES}, not {lanes}.")
    return None if lanes is None else int(lanes)


def _patterns(names: Names) -> list[str]:
    return [os.fspath(name) for name in columns.listed(names)]


def _skips(on_error: str) -> bool:
    if on_error not in ("raise", "skip"):
        raise ValueError(f'on_error must be "raise" or "skip", not {on_error!r}.')
    return on_error == "skip"


def refuse_loaded_state(dataset: object) -> None:
    """A loader has a position of its own, and would start from the top."""
    is_stream = isinstance(dataset, datasets.IterableDataset) and has_loaded_state(dataset)
    if is_stream or (isinstance(dataset, StatefulIterableDataset) and dataset._loop.progress.is_as_loaded):
        raise ValueError(
            "A state was loaded into the dataset, and a StatefulDataLoader cannot go on from that. "
            "Save loader.state_dict(), and give it to loader.load_state_dict()."
        )


def as_recipe(source: Any) -> StatefulIterableDataset:
    return source if isinstance(source, StatefulIterableDataset) else StatefulIterableDataset(source)
