"""Turn a checkpoint of R2-Tuning or of the shuffling paper into a run folder."""

import argparse
import logging

from vtgfast import training
from vtgfast.cli import common

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a .pth file; only its tensors are read")
    parser.add_argument("--recipe", required=True, metavar="NAME", help="its data set's, as mq-qvhighlights")
    parser.add_argument("--out", required=True, metavar="RUN", help="a new run folder")
    common.add_settings(parser)


def run(arguments: argparse.Namespace) -> None:
    found = training.import_checkpoint(
        arguments.checkpoint, recipe=arguments.recipe, out=arguments.out, settings=common.settings(arguments)
    )
    if arguments.json:
        common.print_json(found)
    else:
        log.info("{run}: {parameters:,} parameters".format(**found))
