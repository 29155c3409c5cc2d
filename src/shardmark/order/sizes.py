"""The amounts of data at which reading changes its behaviour, all as multiples of one setting.

A test lowers ``SIZES.megabyte``, and files of a few kilobytes are then read as large ones are. The order of a run
depends on these sizes, so a program must leave them alone.
"""

from dataclasses import dataclass


@dataclass
class Sizes:
    megabyte: int = 1 << 20

    @property
    def small_source(self) -> int:
        """A source of up to this size on disk may be read by every process."""
        return 64 * self.megabyte

    @property
    def piece(self) -> int:
        """About how much a reader reads at a time."""
        return 2 * self.megabyte

    @property
    def least_piece(self) -> int:
        """Short lines take up many times their text as rows, so their pieces are made smaller, down to this."""
        return self.megabyte // 16

    @property
    def stream_piece(self) -> int:
        """A piece of a large compressed source. A decompressor and a request wait beside each, so it is smaller."""
        return self.megabyte // 2

    @property
    def whole_group(self) -> int:
        """A larger row group is decoded in pieces."""
        return 16 * self.megabyte

    @property
    def least_place(self) -> int:
        """A shorter place costs too many requests. It is allowed only where more places are to be open at once."""
        return 2 * self.megabyte

    @property
    def long_place(self) -> int:
        """Against a place of this size, fetching its file's footer is cheap."""
        return 32 * self.megabyte

    @property
    def open_places(self) -> int:
        """The memory for all the places that one lane has open."""
        return 30 * self.megabyte

    @property
    def least_team(self) -> int:
        """A small source runs as so few teams that each has this much of it."""
        return self.megabyte

    @property
    def counted_generator(self) -> int:
        """A generator that gives more than this is taken to be large, and is not counted to its end."""
        return 8 * self.megabyte

    @property
    def counted_source(self) -> int:
        """The rows of a source of up to this size are counted before the first batch, if a function needs indices."""
        return 1024 * self.megabyte

    @property
    def shuffled_block(self) -> int:
        """A shuffle gives out its window in blocks of this size, so that it never holds a second copy of all of it."""
        return self.megabyte

    @property
    def viewed_window(self) -> int:
        """Views keep all of a shuffle window in memory while the next fills, so a larger one gives out copies."""
        return 8 * self.megabyte

    @property
    def worked_on(self) -> int:
        """A stage that works on a few rows at a time takes fewer if they are larger than this together."""
        return self.megabyte // 2

    @property
    def window(self) -> int:
        """A lane's shuffle window of the default size is made shorter if its rows would take up more."""
        return 32 * self.megabyte

    @property
    def places_of_a_rank(self) -> int:
        """The lanes of a rank share places if one place for each lane and source would take up more."""
        return 1024 * self.megabyte

    def scaled(self, nbytes: int) -> int:
        """An overhead that is the same for small data as for large, such as a footer, in proportion to the rest."""
        return nbytes * self.megabyte >> 20


SIZES = Sizes()
