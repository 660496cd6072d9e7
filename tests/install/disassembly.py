"""Finds x86 instructions that a processor without them could reach."""

import re
import subprocess
from collections import defaultdict

SETS = ("baseline", "avx2", "avx512", "avx512_bf16", "amx")
_FUNCTION = re.compile(r"([0-9a-f]+) <(.*)>:$")
_REFERENCE = re.compile(r"\b([0-9a-f]+) <")
# In 64-bit code, these bytes can only start an AVX (VEX) or an AVX-512 (EVEX) instruction.
_PREFIX = re.compile(r"(?:(?:2e|3e|26|36|64|65|67) )*(c4|c5|62) ")


def functions(binary):
    """By address: the name, the widest set that it uses, and the addresses that it mentions."""
    command = ["objdump", "--disassemble", "--demangle", "--insn-width=15", str(binary)]
    found = {}
    for line in subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines():
        if start := _FUNCTION.match(line):
            function = found[int(start[1], 16)] = {"name": start[2], "needs": 0, "mentions": set()}
        elif line.count("\t") >= 2:
            _, encoding, text = line.split("\t", 2)
            if prefix := _PREFIX.match(encoding):
                needs = 2 if prefix[1] == "62" or text.startswith("k") else 1
                needs = (
                    4
                    if re.search("tile|tmm", text.split("<")[0])
                    else 3
                    if "bf16" in text.split()[0]
                    else needs
                )
                function["needs"] = max(function["needs"], needs)
            function["mentions"].update(int(address, 16) for address in _REFERENCE.findall(text))
    return found


def misplaced(found):
    """The names of the functions that use a wider set than one that can reach them.

    The dispatcher's tables guard each set's namespace. All else that nothing mentions is taken to run
    everywhere: static initialisers, and whatever is called through the dynamic linker or a pointer.
    """
    callers = defaultdict(set)
    for address, function in found.items():
        for target in function["mentions"] - {address}:
            callers[target].add(address)

    def own_set(name):
        named = re.search(r"vtgfast::cpu::(avx2|avx512|avx512_bf16|amx)::", name)
        return SETS.index(named[1]) if named and not name.startswith("_GLOBAL_") else None

    reached = {}
    waiting = []
    for address, function in found.items():
        if (level := own_set(function["name"])) is not None:
            waiting.append((address, level))
        elif not callers[address] and ".cold" not in function["name"]:
            waiting.append((address, 0))
    while waiting:
        address, level = waiting.pop()
        if address in found and level < reached.get(address, len(SETS)):
            reached[address] = level
            waiting += [(target, level) for target in found[address]["mentions"]]
    return [f["name"] for address, f in found.items() if f["needs"] > reached.get(address, 0)]
