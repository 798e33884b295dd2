"""Parsing of numbers that were saved in any locale."""

import re
import unicodedata
from collections.abc import Sequence

from panoweave.errors import PanoweaveError

_GROUP_SEPARATOR_PATTERN = re.compile(r"(?<=\d)[ '’](?=\d{3}(?!\d))")  # noqa: RUF001
# A number in which the key may separate thousands.
_GROUPED_PATTERNS = {
    ",": re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ".": re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}
_AMBIGUOUS_PATTERN = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")


def parse_numbers(entries: Sequence[tuple[str, str]], max_magnitudes: Sequence[float]) -> list[float]:
    """Parse all numbers of one file, given as (location, text).

    In a number such as 1,250 the comma is a decimal mark if the file's other numbers use it as one, or if 1250
    exceeds its entry of `max_magnitudes`. Raise `PanoweaveError` if nothing in the file decides this.
    """
    texts = [
        _GROUP_SEPARATOR_PATTERN.sub("", unicodedata.normalize("NFKC", text).strip()).replace("−", "-")
        for _, text in entries
    ]
    decimal_marks = set(map(_find_decimal_mark, texts, max_magnitudes)) - {None}
    numbers = []
    for (location, original_text), text in zip(entries, texts, strict=True):
        if not _AMBIGUOUS_PATTERN.fullmatch(text):
            decimal_mark = _find_decimal_mark(text, 0) or "."
        elif len(decimal_marks) == 1:
            decimal_mark = "," if "," in decimal_marks else "."
        elif "," in text:
            raise PanoweaveError(
                f"{location}: the comma in {text} could mark thousands or decimals; write it without one"
            )
        else:
            decimal_mark = "."
        group_mark = "," if decimal_mark == "." else "."
        if _GROUPED_PATTERNS[group_mark].fullmatch(text):
            text = text.replace(group_mark, "")
        try:
            numbers.append(float(text.replace(decimal_mark, ".")))
        except ValueError:
            raise PanoweaveError(f"{location} has {original_text[:40]!r} where a number is expected") from None
    return numbers


def _find_decimal_mark(text: str, max_magnitude: float) -> str | None:
    """Return the decimal mark that `text` proves its file to use, if any."""
    if not (marks := re.findall(r"[.,]", text)):
        return None
    if _AMBIGUOUS_PATTERN.fullmatch(text) and int(re.sub(r"\D", "", text)) <= max_magnitude:
        return None
    is_repeated = marks.count(marks[-1]) > 1
    return "." if (marks[-1] == ".") != is_repeated else ","
