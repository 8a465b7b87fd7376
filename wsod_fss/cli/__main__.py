import sys

from wsod_fss.cli.main import main

sys.exit(main())
