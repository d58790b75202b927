"""`python -m localnet.build` rebuilds the programs in place."""

import sys

from localnet.build import build_all
from localnet.errors import LocalnetError

if __name__ == "__main__":
    try:
        for path in build_all():
            print(f"{path} ({path.stat().st_size:,} bytes)")
    except (LocalnetError, OSError) as error:
        sys.exit(str(error))
