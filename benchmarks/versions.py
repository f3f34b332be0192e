"""Run the main scenarios on the interpreter that HANGSCOPE_TEST_PYTHON names; print its row."""

import os
import platform
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from catalogue import bundled
from catalogue.trial import COMMANDS, options_parser, score
from harness import PYTHON


def version_of(module: str, expression: str) -> str | None:
    program = f"import {module}; print({module}.{expression})"
    result = subprocess.run([PYTHON, "-c", program], capture_output=True, text=True)
    return result.stdout.strip() or None


options = options_parser(__doc__).parse_args()
python, torch = version_of("platform", "python_version()"), version_of("torch", "__version__")
cases = [c for c in bundled.CASES if not c.name.endswith(", healthy") and (torch or not c.ranks)]
if torch and torch.startswith("2.0."):  # its gloo raises on a wrong world size, so nothing hangs
    cases = [case for case in cases if case.code != "rendezvous-incomplete"]
if not version_of("ray", "__version__"):
    cases = [case for case in cases if case.name != "demo ray-actors"]
results = score(cases, options)
right = [f"{sum(r[command] == 'right' for r in results)} of {len(results)}" for command in COMMANDS]
user = "root" if os.geteuid() == 0 else "ordinary"
print("\n| job's Python | torch | hangscope's Python | user | `run` | `attach` |")
print("|", " | ".join([str(python), torch or "none", platform.python_version(), user, *right]), "|")
sys.exit(any(set(result.values()) != {"right"} for result in results))
