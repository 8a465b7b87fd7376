#!/usr/bin/env python
"""The same as `wsod-fss test`."""

import sys

from wsod_fss.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
