"""Recognises a known category in a cell that a spreadsheet, a CSV reader or an editor has spelled otherwise."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property

_INVISIBLE = re.compile("[\0\u00ad\u200b\u200e\u200f\u2060\ufeff]")
_ACCENTS = re.compile("[\u0300-\u036f]")
_PLAIN_MARKS = str.maketrans("‘’“”‐‑–—−\ufffd", "''\"\"-----?")
_WHOLE = re.compile(r"(-?\d{1,40})(?:\.0*)?", re.ASCII)
_NUMBER = re.compile(r"[$€£]?([+-]?(?:\d{1,40}\.?\d{0,40}|\.\d{1,40})(?:e[+-]?\d{1,3})?)([%$€£]?)", re.ASCII)
_FIELD = r"(\d{1,4}|[a-z]{3,9})"
_DATE = re.compile(
    rf"{_FIELD}[-/., ]+{_FIELD}[-/., ]+(\d{{1,4}})(?:[ t,]+(\d\d?):(\d\d)(?::(\d\d))? ?([ap]m)?)?", re.ASCII
)
_PAIR = re.compile(rf"{_FIELD}(?:[-/ ]+|(?<=[a-z])(?=\d)){_FIELD}", re.ASCII)
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)


class Categories:
    """The texts that one column is known to hold."""

    def __init__(self, known: Iterable[str]) -> None:
        self.known = dict.fromkeys(["", *known])

    def _by(self, keys: Callable[[str], Iterable[Hashable]]) -> dict[Hashable, list[str]]:
        found = defaultdict(list)
        for text in self.known:
            for key in set(keys(text)):
                found[key].append(text)
        return found

    @cached_property
    def _same(self) -> dict[Hashable, list[str]]:
        return self._by(lambda text: [_identity(text)])

    @cached_property
    def _alike(self) -> dict[Hashable, list[str]]:
        return self._by(lambda text: [*_readings(text), *_damaged(text)])

    @cached_property
    def has_numbers(self) -> bool:
        return any(_numbers(folded(text)) for text in self.known)

    def match(self, cell: str | float) -> tuple[list[str], bool]:
        """The categories that the cell may stand for, none if it is new; and whether it certainly is the one."""
        text = cell if isinstance(cell, str) else repr(cell).removesuffix(".0")
        same = self._same.get(_identity(text), [])
        if same and isinstance(cell, str):
            return same, len(same) == 1
        # A number has no spelling left, so 1.1 may be "1.1" or "1.10".
        keys = [*_readings(text), *_month_and_number(text)]
        alike = list(dict.fromkeys([*same, *(known for key in keys for known in self._alike.get(key, ()))]))
        return alike, len(alike) == len(same) == 1 and abs(float(cell)) < 2**53


def folded(text: str) -> str:
    """In lower case, with composed accents and single plain spaces."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text).casefold()).split())


def _identity(text: str) -> Hashable:
    """Equal for spellings of one thing: case, spaces and composed accents aside, a whole number, or a clear date."""
    text = folded(text)
    if whole := _WHOLE.fullmatch(text):
        return int(whole[1])
    dates = _dates(text)
    return dates.pop() if len(dates) == 1 and re.search(r"\d{4}", text) else text


def _month(field: str) -> int:
    """The month's number from 1, or 0 if the field is no month."""
    if field.isdigit():
        return int(field) * (int(field) <= 12)
    return next((number for number, name in enumerate(_MONTHS, 1) if name.startswith(field)), 0)


def _dates(text: str) -> set[datetime]:
    """Every date that folded text can be read as."""
    with suppress(ValueError):
        return {datetime.fromisoformat(text.upper())}
    if not (match := _DATE.fullmatch(text)):
        return set()
    a, b, c, hour, minute, second, half = match.groups("0")
    time = int(hour) if half == "0" else int(hour) % 12 + 12 * (half == "pm"), int(minute), int(second)
    found = set()
    for year, month, day in ((a, b, c), (c, a, b), (c, b, a)):
        for century in {4: [""], 2: ["19", "20"]}.get(len(year), ()):
            with suppress(ValueError):
                found.add(datetime(int(century + year), _month(month), int(day), *time))
    return found


def _numbers(text: str) -> set[Decimal]:
    """Every number that folded text can be read as, with a comma for thousands or for decimals."""
    bare = text.replace(" ", "").lstrip("'")
    spellings = {bare.replace(",", ""), bare.replace(".", "").replace(",", ".")} if "," in bare else {bare}
    matches = filter(None, map(_NUMBER.fullmatch, spellings))
    return {Decimal(match[1]) / (100 if match[2] == "%" else 1) for match in matches}


def _skeleton(text: str) -> str:
    """Without accents, spaces, typographic marks, or a spreadsheet's leading apostrophe."""
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", folded(text))).translate(_PLAIN_MARKS)
    return "".join(plain.split()).lstrip("'")


def _readings(text: str) -> list[Hashable]:
    """Texts that share one of these may be the same category."""
    return [_skeleton(text), *_numbers(folded(text)), *_dates(folded(text))]


def _damaged(known: str) -> Iterator[Hashable]:
    """Readings of what is left of a category once a program has lost some of it."""
    text = folded(known)
    if not known.isascii():  # saved or read in another encoding
        yield _skeleton(known.encode("ascii", "replace").decode())
        yield from (_skeleton(known.encode().decode(encoding, "replace")) for encoding in ("cp1252", "latin-1"))
    for number in _numbers(text):
        if abs(number) >= 10**11:  # a spreadsheet shows 6 digits of these and keeps 15, and a float keeps a few more
            unit = Decimal(10) ** (number.adjusted() - 14)
            yield from (Decimal(f"{number:.5e}"), Decimal(f"{number:.2e}"), number // unit * unit)
            yield from (Decimal(f"{number:.14e}"), Decimal(repr(float(number))))
    for date in _dates(text):
        yield date.replace(second=0, microsecond=0)
        yield Decimal((date.replace(tzinfo=None) - _SPREADSHEET_EPOCH) // timedelta(1))
    if pair := _PAIR.fullmatch(text):  # a spreadsheet takes 3-4, 2024-03 and SEPT2 for dates
        for month, other in (pair.groups(), pair.groups()[::-1]):
            if _month(month) and other.isdigit():
                yield _month(month), int(other) % 100


def _month_and_number(cell: str) -> Iterator[tuple[int, int]]:
    """The two fields from which a spreadsheet may have made this date."""
    text = folded(cell)
    if pair := _PAIR.fullmatch(text):
        for month, other in (pair.groups(), pair.groups()[::-1]):
            if month.isalpha() and other.isdigit():
                yield _month(month), int(other) % 100
    for date in _dates(text):
        yield date.month, date.day
        if date.day == 1:
            yield date.month, date.year % 100
