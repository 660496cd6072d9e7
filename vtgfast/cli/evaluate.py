"""Score predictions against the true windows or ratings."""

import argparse

from vtgfast import metrics
from vtgfast.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--predictions", required=True, metavar="F", help="the predicted windows or saliency")
    parser.add_argument("--truth", metavar="F", help="labelled queries (default: labels in the predictions)")
    names = ", ".join(metrics.PROTOCOLS)
    parser.add_argument("--protocol", default="standard", metavar="NAME", help=f"{names} (default: standard)")


def run(arguments: argparse.Namespace) -> None:
    report = metrics.evaluate(arguments.predictions, arguments.truth, protocol=arguments.protocol)
    if arguments.json:
        common.print_json(report)
    else:
        common.print_table(list(report.items()))
