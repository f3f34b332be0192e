"""The workers of Cloud TPUs, through one `gcloud compute tpus tpu-vm ssh --worker=all` a slice.

gcloud runs an ssh for each worker, all on its own input and output. So no order can reach every
worker, and each collector works by itself; and only a file for each keeps their lines apart.
"""

from __future__ import annotations

import contextlib
import json
import re
import shlex
import shutil
import tempfile
import threading
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from pathlib import Path

from hangscope.collectors.hosts.child import Child, end_all
from hangscope.collectors.hosts.transport import COPY_SECONDS, Ended, Line, Transport, ask, require
from hangscope.errors import HangscopeError

_NAME = re.compile(r"(\w[\w.-]*@)?\w[\w./-]*", re.ASCII)
_WORKER_FAILED = re.compile(
    rb"execution on worker (\d+) failed with (?:return code|exit status) (\d+)"
)
_POLL_SECONDS = 0.05
_OF_ACCOUNT = ("--zone", "--project", "--account", "--configuration", "--impersonate")


class Tpu(Transport):
    timeout = 60.0  # gcloud may first have to hand its key to the workers
    access_remedy = "check that `gcloud compute tpus tpu-vm ssh` and `scp` reach that worker"
    has_input = False

    def __init__(
        self,
        names: str,
        zone: str | None,
        options: Sequence[str] = (),
        timeout: float | None = None,
    ) -> None:
        """Take `names` as a comma-separated list of slices, or as one queued resource."""
        super().__init__([*options, *[f"--zone={zone}"] * bool(zone)], timeout)
        self._names = list(dict.fromkeys(names.split(",")))
        if (odd := next((n for n in self._names if not _NAME.fullmatch(n)), None)) is not None:
            raise HangscopeError(
                f"{odd!r} is no TPU's name", "`gcloud compute tpus tpu-vm list` shows them"
            )
        gcloud = require("gcloud", "install the Google Cloud CLI, or use --hosts")
        # As of gcloud 528, only that track tunnels through IAP.
        track = ["alpha"] * ("--tunnel-through-iap" in options)
        self.gcloud = [gcloud, *track, "compute", "tpus"]
        self.children: list[Child] = []
        self.workers: dict[str, tuple[str, str]] = {}  # each host's slice, and its number there
        self.lock, self._is_closed = threading.RLock(), False
        self._folder: Path | None = None
        self._command: Sequence[str] = ()

    def start(self, command: Sequence[str]) -> None:
        self._folder, self._command = Path(tempfile.mkdtemp(prefix="hangscope-")), command
        self._start_slices(self._names)

    def _start_slices(self, names: Sequence[str]) -> None:
        with self.lock:
            for name in () if self._is_closed else names:
                folder = Path(tempfile.mkdtemp(dir=self._folder))
                prefix = f"{name.rpartition('@')[2]}-" * (len(names) > 1)
                self.unheard.add(name)
                _Slice(self, name, prefix, folder, self._command)

    def give_up(self, name: str, reason: str) -> None:
        """Report that no worker of a slice was reached, or retry its name as a queued resource."""
        if self._names == [name] and "NOT_FOUND" in reason and (slices := self._slices_of(name)):
            self._names = []
            return self._start_slices(slices)
        remedy = "check the name, --zone and the project with `gcloud compute tpus tpu-vm list`"
        if self._names == [name]:
            return self.events.put(HangscopeError(f"gcloud failed: {reason[:300]}", remedy))
        self.events.put(Line(name, reason.encode()))
        return self.events.put(Ended(name))

    def _slices_of(self, resource: str) -> list[str]:
        user, at, name = resource.rpartition("@")
        options = [word for word in self.options if word.startswith(_OF_ACCOUNT) and "=" in word]
        query = [*self.gcloud, "queued-resources", "describe", name, "--format=json", *options]
        with contextlib.suppress(HangscopeError, ValueError, KeyError, TypeError):
            specs = json.loads(ask(query, self.timeout, ""))["tpu"]["nodeSpec"]
            return [user + at + s["nodeId"] for s in specs if _NAME.fullmatch(s["nodeId"])]
        return []

    def can_copy(self, hosts: Collection[str]) -> bool:
        return True

    def copy(self, file: Path, folder: str, hosts: Collection[str]) -> bool:
        workers: dict[str, list[str]] = defaultdict(list)
        for name, number in map(self.workers.__getitem__, hosts):
            workers[name].append(number)
        options = [word.replace("--ssh-flag", "--scp-flag") for word in self.options]
        copies = []
        with self.lock:
            for name, numbers in () if self._is_closed else workers.items():
                words = [*self.gcloud, "tpu-vm", "scp", str(file), f"{name}:{folder}/{file.name}"]
                words += [f"--worker={','.join(numbers)}", *options]
                copies.append(Child(words, lambda _: None, lambda _: None, folder=self._folder))
            self.children += copies
        return all([copy.succeeds_within(COPY_SECONDS) for copy in copies])  # noqa: C419

    def tell(self, lines: bytes, hosts: Collection[str] | None = None) -> None:
        pass

    def close(self) -> None:
        with self.lock:
            self._is_closed = True
        end_all(self.children, patience=0.0)  # a collector ends when its output is gone
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)


class _Slice:
    def __init__(
        self, tpu: Tpu, name: str, prefix: str, folder: Path, command: Sequence[str]
    ) -> None:
        self._tpu, self._name, self._prefix = tpu, name, prefix
        self._hosts: dict[Path, str] = {}
        self._offsets: dict[Path, int] = {}
        self._said: deque[bytes] = deque(maxlen=20)
        self._codes: dict[str, int] = {}
        self._has_ended = threading.Event()
        # gcloud 528 checks --output-directory, and then writes to ./None instead.
        (logs := folder / "None").mkdir()
        words = [*tpu.gcloud, "tpu-vm", "ssh", name, "--worker=all", f"--output-directory={logs}"]
        words += [*tpu.options, f"--command={shlex.join(command)}"]
        gcloud = Child(words, self._hear, lambda _: self._has_ended.set(), folder=folder)
        tpu.children.append(gcloud)
        gcloud.tell(b"")
        threading.Thread(target=self._follow, args=(logs,), daemon=True).start()

    def _hear(self, line: bytes) -> None:
        self._said.append(line)
        if failed := _WORKER_FAILED.search(line):
            self._codes[f"{self._prefix}worker-{int(failed[1])}"] = int(failed[2])

    def _follow(self, folder: Path) -> None:
        events, is_over = self._tpu.events, False
        while not is_over:
            is_over = self._has_ended.wait(_POLL_SECONDS)
            ended = [(host, self._codes.pop(host)) for host in list(self._codes)]
            try:
                self._read(folder)
            except OSError:
                return  # it has been closed
            for host, code in ended:
                events.put(Ended(host, code))
        for host in self._hosts.values():
            events.put(Ended(host))
        if not self._hosts:
            said = [line.decode(errors="replace").strip() for line in self._said]
            reason = next((line for line in said if line.startswith("ERROR")), " ".join(said[-1:]))
            self._tpu.give_up(self._name, reason)
            self._tpu.unheard.discard(self._name)

    def _read(self, folder: Path) -> None:
        for path in set(folder.glob("[0-9]*.log")) - self._hosts.keys():
            host = self._hosts[path] = f"{self._prefix}worker-{path.stem}"
            self._tpu.workers[host] = self._name, path.stem
            self._tpu.hosts.append(host)
            self._tpu.unheard.discard(self._name)
        for path, host in self._hosts.items():
            with open(path, "rb") as file:
                file.seek(self._offsets.get(path, 0))
                text = file.read().rpartition(b"\n")
            self._offsets[path] = self._offsets.get(path, 0) + len(text[0]) + len(text[1])
            for line in text[0].splitlines():
                self._tpu.events.put(Line(host, line))
