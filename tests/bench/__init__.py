import sys
from pathlib import Path

# The scripts import their helpers from their own folder, and so do their tests.
sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
