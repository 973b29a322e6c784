import sys

from bitlean.cli.main import main

sys.exit(main())
