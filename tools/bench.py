"""The read benchmark: latentstore beside its peers. See `python tools/bench.py --help`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    root = Path(__file__).resolve().parents[1]
    sys.path[0] = str(root)
    sys.path.append(str(root / ".venv-bench"))  # Last, so that the project's own packages win.

    from tools.benchmark.command import main

    sys.exit(main())
