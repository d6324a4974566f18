import sys

from tune_magics.cli import main

sys.exit(main())
