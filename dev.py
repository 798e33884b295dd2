"""Run a command in this checkout's virtual environment, .venv, creating or updating it if necessary.

python dev.py panoweave demo demo
python dev.py pytest
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

PROJECT_ROOT = Path(__file__).resolve().parent
VENV_DIRECTORY = PROJECT_ROOT / ".venv"
BIN_DIRECTORY = VENV_DIRECTORY / ("Scripts" if os.name == "nt" else "bin")


def main() -> int:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    stamp_path, pyproject_bytes = VENV_DIRECTORY / "installed.toml", (PROJECT_ROOT / "pyproject.toml").read_bytes()
    if not stamp_path.exists() or stamp_path.read_bytes() != pyproject_bytes:
        venv.create(VENV_DIRECTORY, with_pip=True)
        if exit_status := subprocess.call(
            [BIN_DIRECTORY / "python", "-m", "pip", "install", "-q", "-e", f"{PROJECT_ROOT}[test]"]
        ):
            return exit_status
        stamp_path.write_bytes(pyproject_bytes)
    return subprocess.call([BIN_DIRECTORY / sys.argv[1], *sys.argv[2:]])


if __name__ == "__main__":
    sys.exit(main())
