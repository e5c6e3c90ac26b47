import sys

from ._entry.doctor import main

sys.exit(main())
