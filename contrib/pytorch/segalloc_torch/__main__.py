"""Runs a Python program with segalloc as PyTorch's allocator, and so the Python programs that it starts.

usage: python -m segalloc_torch SCRIPT [ARGUMENT...]
       python -m segalloc_torch -m MODULE [ARGUMENT...]
       torchrun [OPTION...] -m segalloc_torch SCRIPT [ARGUMENT...]

Settings come from SEGALLOC_CONF, as in SEGALLOC_CONF=policy:tight,limit:40GiB.
"""

import os
import sys
from pathlib import Path

STARTUP = Path(__file__).with_name("startup")


def interpreter_options() -> list[str]:
    """Return the options that Python was given before -m, which may be joined to them or to the module's name."""
    *options, last = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    switch = last.removesuffix(__package__) or options.pop()
    return options if switch == "-m" else [*options, switch.removesuffix("m")]


def main() -> None:
    """Become Python again, so that the program runs exactly as it would by itself."""
    program = sys.argv[1:]
    if len(program) > 1 and program[0].startswith("--local-rank="):  # torch.distributed.launch puts it first.
        program.append(program.pop(0))
    if program and program[0] in ("-h", "--help"):
        print(__doc__, end="")
        return
    if not program:
        print(__doc__, end="", file=sys.stderr)
        sys.exit(2)
    if sys.flags.ignore_environment or sys.flags.no_site:
        sys.exit("segalloc_torch cannot start under python -E, -I or -S: call segalloc_torch.install() in the script")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(STARTUP), os.environ.get("PYTHONPATH"))))
    os.execv(sys.executable, [sys.executable, *interpreter_options(), *program])


main()
