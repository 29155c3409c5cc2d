"""Names a row in the same way whichever lane has read it, and finds its number in file order."""

from bisect import bisect_right
from collections.abc import Iterable

from shardmark.formats.reader import Reader
from shardmark.pipeline import origins


def plain_codes(reader: Reader, codes: list[int]) -> list[int]:
    """Codes that hold only the file and the row. Rows that count from a byte are counted from the file's top."""
    shifts = {}
    for start in {code >> origins.FIELD_BITS for code in codes}:
        first = origins.decode(start << origins.FIELD_BITS)
        row = reader.row_number(first) if first.anchor else 0
        assert row is not None
        shifts[start] = origins.encode(origins.Address(0, 0, first.file, 0, row)) - (start << origins.FIELD_BITS)
    return [code + shifts[code >> origins.FIELD_BITS] for code in codes]


class RowNumbers:
    """Call it with rows' codes for their numbers. ``pieces`` has the codes of all rows, in file order.

    It keeps one entry for each stretch of consecutive codes, so its size does not grow with the rows.
    """

    def __init__(self, reader: Reader, pieces: Iterable[list[int]]) -> None:
        self.are_distinct = True  # they are not if a line holds several rows
        self._reader = reader
        self._first_codes: list[int] = []
        self._first_numbers: list[int] = []
        previous, count = -2, 0
        for codes in pieces:
            for code in plain_codes(reader, codes):
                if code != previous + 1:
                    self.are_distinct &= code > previous
                    self._first_codes.append(code)
                    self._first_numbers.append(count)
                previous, count = code, count + 1

    def __call__(self, codes: list[int]) -> list[int]:
        numbers = []
        for code in plain_codes(self._reader, codes):
            stretch = bisect_right(self._first_codes, code) - 1
            numbers.append(self._first_numbers[stretch] + code - self._first_codes[stretch])
        return numbers
