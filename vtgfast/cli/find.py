"""Find the moments that a sentence describes, in video files or a store."""

import argparse
import dataclasses
import logging

from vtgfast import video
from vtgfast.cli import common
from vtgfast.cli.extract import SKIPPED, add_encoding
from vtgfast.reports.moments import clock
from vtgfast.utils.phrases import printable
from vtgfast.video.search.library import DEFAULT_MAX_LENGTH, DEFAULT_TOP

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("query", metavar="QUERY", help="a sentence, in quotes")
    parser.add_argument("videos", nargs="+", metavar="VIDEO_OR_STORE", help="video files, folders or stores")
    parser.add_argument("--run", metavar="RUN", help="a trained run (default: the encoder alone)")
    parser.add_argument("--text", metavar="P", help="with --run: its GloVe file, or its text encoder")
    parser.add_argument("--top", type=int, default=DEFAULT_TOP, metavar="K", help=f"default: {DEFAULT_TOP}")
    parser.add_argument("--min-score", type=float, metavar="X", help="leave out moments that score less")
    parser.add_argument(
        "--max-length",
        type=float,
        metavar="S",
        help=f"the longest moment, in seconds (default: {DEFAULT_MAX_LENGTH:g}, or what the run gives)",
    )
    parser.add_argument("--report", metavar="PAGE", help="write an HTML page with a player")
    parser.add_argument("--cut", metavar="DIR", help="save each moment there as an MP4 file")
    add_encoding(parser, "the run's or the store's")


def run(arguments: argparse.Namespace) -> int:
    given = vars(arguments)
    library = video.Library(
        arguments.videos, **{name: given[name] for name in ("run", "text", "encoder", "fps", "device")}
    )
    moments = library.find(
        arguments.query, **{name: given[name] for name in ("top", "min_score", "max_length", "report", "cut")}
    )
    if arguments.json:
        common.print_json([dataclasses.asdict(moment) for moment in moments])
    elif moments:
        rows = [[printable(m.video), clock(m.start), clock(m.end), f"{m.score:.3f}"] for m in moments]
        common.print_table([["video", "start", "end", "score"], *rows])
    else:
        log.info("no moment was found")
    if arguments.report:
        log.info("the page is %s", arguments.report)
    return SKIPPED if library.skipped else 0
