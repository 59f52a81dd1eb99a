"""`python -m tnn`, the same as the `tnn` command."""

import sys

from tnn._cli import main

if __name__ == "__main__":
    sys.exit(main())
