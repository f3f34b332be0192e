"""Stands in for kubectl: the test network's hosts are the pods."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

folder = Path(os.environ["STAND_IN_FOLDER"])
words = sys.argv[1:]
split = words.index("--") if "--" in words else len(words)
parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("verb", choices=["get", "exec"])
parser.add_argument("name")
for option in ("--namespace", "--container", "--selector", "--output"):
    parser.add_argument(option)
parser.add_argument("--stdin", action="store_true")
given, command = parser.parse_intermixed_args(words[:split]), words[split + 1 :]

if given.verb == "get":
    pods = {"n1": {"phase": "Running"}, "n2": {"phase": "Running"}, "n9": {"phase": "Pending"}}
    pods = json.loads(os.environ.get("STAND_IN_PODS", "null")) or pods
    is_found = (given.namespace, given.selector) == ("team", "app in (train,eval)")
    items = [{"metadata": {"name": n}, "status": p} for n, p in pods.items() if is_found]
    print(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    sys.exit()

if not given.container:
    print('Defaulted container "pytorch" out of: pytorch, logs', file=sys.stderr, flush=True)
path = f"{os.path.dirname(sys.executable)}:{os.defpath}"
if command[0] in os.environ.get("STAND_IN_LACKS", "").split() or not shutil.which(
    command[0], path=path
):
    runc = f'OCI runtime exec failed: exec: "{command[0]}": executable file not found in $PATH'
    crun = f"executable file `{command[0]}` not found in $PATH: No such file or directory"
    sys.exit(crun if given.name == "n2" else runc)
pod = ["nsenter", "-n", "-u", "-m", "-p", "-t", (folder / f"{given.name}.pid").read_text()]
stdin = None if given.stdin else subprocess.DEVNULL
if code := subprocess.run([*pod, "env", "-i", f"PATH={path}", *command], stdin=stdin).returncode:
    print(f"command terminated with exit code {code}", file=sys.stderr)
sys.exit(code)
