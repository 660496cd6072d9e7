"""Show versions, the instruction set and each op's back end."""

import argparse

from vtgfast import training
from vtgfast.cli import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(arguments: argparse.Namespace) -> None:
    found = training.info()
    if arguments.json:
        common.print_json(found)
        return
    facts = found["versions"] | {
        key.replace("_", " "): found[key] for key in ("instruction_set", "threads", "gpu")
    }
    facts["recipes"] = ", ".join(found["recipes"])
    common.print_table([(name, value or "none") for name, value in facts.items()], labels=2)
    print()
    by_device = found["ops"]
    rows = [[op, *(ops[op] for ops in by_device.values())] for op in next(iter(by_device.values()))]
    common.print_table([["op", *(f"on {device} tensors" for device in by_device)], *rows], labels=3)
    if found["missing"]:
        print()
    for name, reason in found["missing"].items():
        print(f"no {name} back end: {reason}")
