"""Stands in for `gcloud compute tpus`, after the source of gcloud 528.

Like the real one, it runs an ssh for each worker at once, all on its own standard input, and
retries one that cannot connect. The TPU `slice-N` is the test network's first N hosts, and `only-N`
its host N, which only IAP reaches. The queued resource `pair` has only-1 and only-2.
"""

import argparse
import json
import os
import subprocess
import sys
import threading
import time

is_alpha = sys.argv[1] == "alpha"
words = sys.argv[1 + is_alpha :]
assert words[:2] == ["compute", "tpus"]
parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("names", nargs="+")
for option in ("--worker", "--zone", "--command", "--output-directory", "--format"):
    parser.add_argument(option)
for option in ("--internal-ip", *["--tunnel-through-iap"] * is_alpha):
    parser.add_argument(option, action="store_true")
given = parser.parse_args(words[4:])
tpu, _, path = given.names[-1].partition(":")
if words[2:4] == ["queued-resources", "describe"] and tpu == "pair":
    print(json.dumps({"tpu": {"nodeSpec": [{"nodeId": "only-1"}, {"nodeId": "only-2"}]}}))
    sys.exit()
kind, _, number = tpu.partition("-")
if kind not in ("slice", "only") or given.zone != "here-1a":
    sys.exit(f"ERROR: (gcloud.compute.tpus.tpu-vm.ssh) NOT_FOUND: '{tpu}' was not found")
assert kind == "slice" or given.tunnel_through_iap
hosts = [f"n{n + 1}" for n in range(int(number))] if kind == "slice" else [f"n{number}"]
ssh = ["ssh", "-F", f"{os.environ['STAND_IN_FOLDER']}/ssh_config", "-T"]

if words[2:4] == ["tpu-vm", "scp"]:
    for worker in map(int, given.worker.split(",")):
        with open(given.names[0], "rb") as file:
            subprocess.run([*ssh, hosts[worker], f"cat >{path}"], stdin=file, check=True)
    sys.exit()

assert (words[2:4], given.worker) == (["tpu-vm", "ssh"], "all")
assert os.path.samefile(given.output_directory, "None")  # where gcloud 528 writes, by mistake


def reach(worker):
    with open(f"{given.output_directory}/{worker}.log", "w") as log:
        for _ in range(10):
            os.write(2, b"SSH: Attempting to connect to worker %d...\n" % worker)
            command = [*ssh, hosts[worker], "--", *given.command.split(" ")]
            code = subprocess.run(command, stdout=log, stderr=log).returncode
            if code != 255:
                break
            time.sleep(5)
    if code:
        text = b"##### Command execution on worker %d failed with exit status %d. Continuing.\n"
        os.write(2, text % (worker, code))


for index in range(len(hosts)):
    threading.Thread(target=reach, args=(index,)).start()
