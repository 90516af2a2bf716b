"""A spreadsheet runs some texts in a CSV file as formulas, unless an apostrophe stands before them."""

import re

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-][\d.,]+([eE][+-]?\d+)?%?\s*")


def guarded(text: str) -> str:
    """A text that looks guarded already gets one more, so that `unguarded` gives every text back as it was."""
    bare = text.lstrip("'")
    return "'" + text if _FORMULA.match(bare) and not _NUMBER.fullmatch(bare) else text


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and guarded(cell[1:]) == cell else cell
