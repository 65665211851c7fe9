"""Parses a column of amounts as spreadsheets format them: with a currency, digit grouping and either decimal mark."""

import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal

from ...core import ProvenanceError, format_items

_AMOUNT = re.compile(r"(?P<prefix>\D*?)(?P<digits>[.,]?\d[\d.,]*(?:[eE][-+]?\d{1,2})?|-)(?P<suffix>[^\d-]*)", re.ASCII)
_IGNORED_CHARACTERS = re.compile(r"[\s'\N{RIGHT SINGLE QUOTATION MARK}]")  # these may group digits
_AMBIGUOUS_DIGITS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_UNIT = re.compile(r"|%|[A-Z]{3}|kr\.?|zł|Kč")
_DECIMAL_POINT_CURRENCIES = {"$", "US$", "USD", "£", "GBP", "¥", "JPY", "₹", "INR"}


def _split_amount(location: str, cell: str) -> tuple[bool, str, str]:
    """Return whether the amount is negative, its digits with their separators, and its currency."""
    text = _IGNORED_CHARACTERS.sub("", cell).replace("\N{MINUS SIGN}", "-")
    if match := _AMOUNT.fullmatch(text):
        affixes = match["prefix"] + match["suffix"]
        unit = re.sub(r"[-+()]", "", affixes)
        if _UNIT.fullmatch(unit) or unicodedata.category(unit[-1]) == "Sc":
            digits = "0" if match["digits"] == "-" else match["digits"]  # the accounting format of zero
            return "-" in affixes or "(" in affixes, digits, unit
    raise ProvenanceError(f"{location}: {cell!r} is not a number")


def _infer_decimal_mark(digits: str) -> str | None:
    """Return the decimal mark that `digits` implies, or `None` if either is possible."""
    if not (marks := re.findall("[.,]", digits)) or _AMBIGUOUS_DIGITS.fullmatch(digits):
        return None
    return marks[-1] if marks.count(marks[-1]) == 1 else {".": ",", ",": "."}[marks[-1]]


def _select_decimal_mark(source: str, numbers: list[str], unit: str) -> str:
    if len(marks := set(filter(None, map(_infer_decimal_mark, numbers)))) > 1:
        raise ProvenanceError(f"{source} mixes decimal points and decimal commas")
    if marks:
        return marks.pop()
    for digits in filter(_AMBIGUOUS_DIGITS.fullmatch, numbers):
        if unit not in _DECIMAL_POINT_CURRENCIES and (unit or "," in digits):
            remedy = "save the column without digit grouping, or with two decimals"
            raise ProvenanceError(f"{source}: {digits} may have a decimal mark or grouped thousands; {remedy}")
    return "."


def parse_amounts(source: str, cells: Mapping[int, str]) -> list[Decimal]:
    """Parse the `cells` of one column, by line number. `source` identifies the column in errors.

    Raises:
        ProvenanceError: If a cell is not a number, if the decimal mark is ambiguous, or if the currencies differ.
    """
    parts = {line: _split_amount(f"{source}, line {line}", cell) for line, cell in cells.items()}
    if len(units := sorted({unit for _, _, unit in parts.values()} - {""})) > 1:
        raise ProvenanceError(f"{source} mixes the units {format_items(units)}; convert the amounts to one")
    mark = _select_decimal_mark(source, [digits for _, digits, _ in parts.values()], "".join(units))
    separator, amounts = "," if mark == "." else ".", []
    valid_digits = re.compile(
        rf"(\d{{0,30}}|\d{{1,3}}(\{separator}\d{{2,3}}){{0,9}}\{separator}\d{{3}})(\{mark}\d*)?([eE].*)?"
    )
    for line, (is_negative, digits, _) in parts.items():
        if not valid_digits.fullmatch(digits):
            raise ProvenanceError(f"{source}, line {line}: {cells[line]!r} is not a number")
        amount = Decimal(digits.replace(separator, "").replace(mark, "."))
        amounts.append(-amount if is_negative else amount)
    return amounts
