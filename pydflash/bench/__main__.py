import sys

from pydflash.bench import main

sys.exit(main())
