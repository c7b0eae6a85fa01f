"""`python -m exeat`."""

import sys

from exeat.cli import main

sys.exit(main())
