#!/usr/bin/env python
"""The same as `wsod-fss train`."""

import sys

from wsod_fss.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
