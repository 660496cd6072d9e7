"""One reader for each layout of labels. Each has `fits`, which looks at a file's content, and `read`."""

from types import ModuleType

from vtgfast.data.labels.layouts import (
    captions,
    charades_sta,
    ego4d,
    highlights,
    moment_detr,
    spreadsheet,
    tacos,
    tvsum_mat,
    tvsum_tsv,
)
from vtgfast.data.labels.layouts.label_file import LabelFile
from vtgfast.utils.errors import InputError
from vtgfast.utils.phrases import brief

# In the order in which they are tried: a later one may fit an earlier one's files too.
READERS = {
    "tvsum-mat": tvsum_mat,
    "ego4d": ego4d,
    "tacos": tacos,
    "captions": captions,
    "highlights": highlights,
    "moment-detr": moment_detr,
    "tvsum-tsv": tvsum_tsv,
    "charades-sta": charades_sta,
    "spreadsheet": spreadsheet,
}


def recognise(source: LabelFile) -> tuple[str, ModuleType]:
    for name, reader in READERS.items():
        if reader.fits(source):
            return name, reader
    where, line = next(source.lines())
    if line.startswith("{\\rtf"):
        raise InputError(f"{source.path}: the file is rich text; save it as plain text")
    raise InputError(
        f"{where}: {brief(line)} starts no known layout: not JSON, not VIDEO START END##SENTENCE, and not a "
        "table with the header video,start,end,query"
    )
