"""The token files that ``load_tokens`` is asked for, and the source that reads them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from datasets import List, Value

from shardmark.formats.reader import Readers
from shardmark.formats.token_layouts import COMPANIONS
from shardmark.formats.tokens import TokenOptions, TokenReader
from shardmark.pipeline.lane import FaultPolicy
from shardmark.sources.source import Source
from shardmark.storage.cache import DiskCache
from shardmark.storage.files import Location
from shardmark.storage.listing import Listing
from shardmark.storage.retry import Retrier
from shardmark.storage.search import FileSearch

_DATA_ENDINGS = tuple(ending for ending, _ in COMPANIONS.values())
_COMPANION_ENDINGS = (".metadata", *(ending for _, endings in COMPANIONS.values() for ending in endings))


@dataclass(frozen=True)
class TokenFiles:
    patterns: Sequence[Location]
    options: TokenOptions

    def as_source(self, policy: FaultPolicy, cache: DiskCache | None) -> Source:
        search = FileSearch(Retrier(policy.retry_seconds))
        locations = [location for pattern in self.patterns for location in _data_files(search, pattern)]
        beside = [self._companions(search, location) for location in locations]
        reader = TokenReader(Listing(locations, policy.retry_seconds, cache), beside, self.options, policy)
        reader.tokens = reader.find_tokens()
        source = Source(Readers(reader), partial(self._readers_of_files, reader, beside))
        columns = ["input_ids", *["labels"] * reader.tokens.has_labels]
        source.declared_features = dict.fromkeys(columns, List(Value("int64")))
        return source

    def _companions(self, search: FileSearch, file: Location) -> dict[str, Location]:
        format = "olmo" if self.options.format == "npy" else self.options.format
        found: dict[str, Location] = {}
        for name, (data_ending, endings) in COMPANIONS.items():
            if format in (None, name) and file.name.endswith(data_ending):
                found |= {each: other for each in endings if (other := search.beside(file, data_ending, each))}
        return found

    def _readers_of_files(
        self, of_all: TokenReader, beside: Sequence[Mapping[str, Location]], files: Sequence[int]
    ) -> Readers:
        listing = of_all.listing.of([of_all.listing.locations[file] for file in files])
        reader = TokenReader(listing, [beside[file] for file in files], self.options, of_all.policy)
        reader.tokens = of_all.tokens
        return Readers(reader)


def _data_files(search: FileSearch, pattern: Location) -> list[Location]:
    """Megatron's users name a pair of files by its index, or without any ending."""
    as_pair = replace(pattern, url=pattern.url.removesuffix(".idx") + ".bin")
    for each in (pattern, as_pair):
        found = search.find(each, lambda name: name.endswith(_DATA_ENDINGS))
        if data := [location for location in found if not location.name.endswith(_COMPANION_ENDINGS)]:
            return data
    raise FileNotFoundError(f"load_tokens finds no token file at {pattern.name}.")
