"""`python -m vtgfast.train` is `vtgfast train`."""

import sys

from vtgfast.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
