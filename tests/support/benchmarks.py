"""Running the scripts in benchmarks/."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def script(name, *flags):
    command = [sys.executable, ROOT / "benchmarks" / name, *flags]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def figures(name, *flags):
    done = script(name, *flags, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
