"""Makes `python -m brstack` the `brstack` command."""

import sys

from brstack.cli.main import main

sys.exit(main(sys.argv[1:]))
