import sys

from ._entry.command import main

sys.exit(main())
