"""The workers of a Cloud TPU, through one `gcloud compute tpus tpu-vm ssh --worker=all`.

gcloud runs an ssh for each worker, all on its own input and output. So no order can reach every
worker, and each collector works by itself; and only a file for each keeps their lines apart.
"""

from __future__ import annotations

import re
import shlex
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from hangscope.collectors.hosts.child import Child, end_all
from hangscope.collectors.hosts.transport import Ended, Line, Transport, require
from hangscope.errors import HangscopeError

_NAME = re.compile(r"(\w[\w.-]*@)?\w[\w./-]*", re.ASCII)
_WORKER_FAILED = re.compile(
    rb"execution on worker (\d+) failed with (?:return code|exit status) (\d+)"
)
_POLL_SECONDS = 0.05


class Tpu(Transport):
    timeout = 60.0  # gcloud may first have to hand its key to the workers
    access_remedy = "check that `gcloud compute tpus tpu-vm ssh` reaches that worker"

    def __init__(
        self, name: str, zone: str | None, options: Sequence[str] = (), timeout: float | None = None
    ) -> None:
        super().__init__([*options, *[f"--zone={zone}"] * bool(zone)], timeout)
        if not _NAME.fullmatch(name):
            raise HangscopeError(
                f"{name!r} is no TPU's name", "`gcloud compute tpus tpu-vm list` shows them"
            )
        self._gcloud = require("gcloud", "install the Google Cloud CLI, or use --hosts")
        self._name = name
        self._children: list[Child] = []
        self._folder: Path | None = None
        self._offsets: dict[Path, int] = {}
        self._said: deque[bytes] = deque(maxlen=20)
        self._codes: dict[str, int] = {}
        self._has_ended = threading.Event()

    def start(self, command: Sequence[str]) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="hangscope-"))
        # gcloud 528 checks --output-directory, and then writes to ./None instead.
        (folder := self._folder / "None").mkdir()
        words = [self._gcloud, "compute", "tpus", "tpu-vm", "ssh", self._name]
        words += ["--worker=all", f"--output-directory={folder}", *self.options]
        words.append(f"--command={shlex.join(command)}")
        gcloud = Child(words, self._hear, lambda _: self._has_ended.set(), folder=self._folder)
        self._children.append(gcloud)
        gcloud.tell(b"")
        threading.Thread(target=self._follow, args=(folder,), daemon=True).start()

    def _hear(self, line: bytes) -> None:
        self._said.append(line)
        if failed := _WORKER_FAILED.search(line):
            self._codes[f"worker-{int(failed[1])}"] = int(failed[2])

    def _follow(self, folder: Path) -> None:
        is_over = False
        while not is_over:
            is_over = self._has_ended.wait(_POLL_SECONDS)
            ended = [(host, self._codes.pop(host)) for host in list(self._codes)]
            try:
                self._read(folder)
            except OSError:
                return  # it has been closed
            for host, code in ended:
                self.events.put(Ended(host, code))
        for host in self.hosts:
            self.events.put(Ended(host))
        if not self.hosts:
            said = [line.decode(errors="replace").strip() for line in self._said]
            reason = next((line for line in said if line.startswith("ERROR")), " ".join(said[-1:]))
            remedy = "check the name, --zone and the project with `gcloud compute tpus tpu-vm list`"
            self.events.put(HangscopeError(f"gcloud failed: {reason[:300]}", remedy))

    def _read(self, folder: Path) -> None:
        logs = {path: f"worker-{path.stem}" for path in folder.glob("[0-9]*.log")}
        self.hosts = list(logs.values())
        for path, host in logs.items():
            with open(path, "rb") as file:
                file.seek(self._offsets.get(path, 0))
                text = file.read().rpartition(b"\n")
            self._offsets[path] = self._offsets.get(path, 0) + len(text[0]) + len(text[1])
            for line in text[0].splitlines():
                self.events.put(Line(host, line))

    def tell(self, lines: bytes) -> None:
        pass

    def close(self) -> None:
        end_all(self._children, patience=0.0)  # a collector ends when its output is gone
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
