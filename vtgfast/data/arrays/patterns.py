"""Names with a place for an id, as in clip/{vid}.npz."""

import os
import re

PLACEHOLDER = re.compile(r"\{(?:vid|qid|id)\}")


def id_regex(pieces: list[str], ending: str = "") -> re.Pattern[str]:
    """For text that has one id, its first group, between all the `pieces`."""
    first, *rest = (re.escape(piece.replace(os.sep, "/")) for piece in pieces)
    return re.compile(first + "(.+)" + r"(?:\1)".join(rest) + ending, re.DOTALL)
