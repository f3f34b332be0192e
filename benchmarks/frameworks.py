"""Hang real training frameworks, and count the right answers of `run` and of `attach`."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from catalogue.frameworks import CASES
from catalogue.trial import benchmark

benchmark(CASES, __doc__)
