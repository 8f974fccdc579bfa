import sys

from pydflash.cli import main

sys.exit(main())
