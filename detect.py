"""The same as `mvdet detect`."""

import sys

from mvdet.commands.main import main

if __name__ == "__main__":
    sys.exit(main(["detect", *sys.argv[1:]]))
