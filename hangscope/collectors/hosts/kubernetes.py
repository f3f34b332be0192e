"""Pods, through one `kubectl exec` each."""

from __future__ import annotations

import re
import threading
from collections.abc import Collection, Sequence

import msgspec

from hangscope.collectors.hosts import wire
from hangscope.collectors.hosts.child import Child, end_all
from hangscope.collectors.hosts.messages import Scope
from hangscope.collectors.hosts.transport import Ended, Gone, Line, Transport, ask, require
from hangscope.errors import HangscopeError

# As runc says it, and crun, which puts the program's name in between.
_NOT_THERE = re.compile(rb"executable file .*not found|no such file or directory", re.IGNORECASE)


class _Fields(msgspec.Struct, rename="camel"):
    pass


class _Ending(_Fields):
    reason: str = ""
    exit_code: int = 0


class _State(_Fields):
    terminated: _Ending | None = None
    waiting: _Ending | None = None


class _Container(_Fields):
    name: str = ""
    state: _State = msgspec.field(default_factory=_State)
    last_state: _State = msgspec.field(default_factory=_State)

    @property
    def ending(self) -> _Ending | None:
        """How the container ended, if it is not running now. It may be awaiting a restart."""
        return self.state.terminated or (self.state.waiting and self.last_state.terminated)


class _Status(_Fields):
    phase: str = "Running"
    reason: str = ""  # such as Evicted
    container_statuses: list[_Container] = []


class _Named(_Fields):
    name: str
    annotations: dict[str, str] = {}


class _Spec(_Fields):
    containers: list[_Named] = []


class _Pod(_Fields):
    metadata: _Named
    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)

    def fate(self, container: str | None) -> str | None:
        """Say why the pod is not running, or return None if it is.

        Without a `container`, this goes by the one that kubectl would choose.
        """
        name = container or self.metadata.annotations.get("kubectl.kubernetes.io/default-container")
        name = name or next((listed.name for listed in self.spec.containers), None)
        own = (c.ending for c in self.status.container_statuses if name in (c.name, None))
        ending, phase = next(filter(None, own), None), self.status.phase
        if phase == "Pending":
            return "has not started"
        if phase not in ("Failed", "Succeeded") and not ending:
            return None
        details = [self.status.reason or (ending.reason if ending else "")]
        details += [f"exit code {ending.exit_code}"] if ending else []
        is_fine = phase == "Succeeded" or (phase != "Failed" and ending and not ending.exit_code)
        how = ", ".join(word for word in details if word not in ("", "Error", "Completed"))
        return f"has {'finished' if is_fine else 'failed'}" + f" ({how})" * bool(how)


class _Pods(_Fields):
    items: list[_Pod]


class Kubernetes(Transport):
    access_remedy = "check `kubectl auth can-i create pods --subresource=exec`, and --container"

    def __init__(
        self,
        selector: str,
        namespace: str | None,
        container: str | None,
        options: Sequence[str] = (),
        timeout: float | None = None,
    ) -> None:
        super().__init__([*options, *[f"--namespace={namespace}"] * bool(namespace)], timeout)
        if not selector.strip():
            raise HangscopeError("--k8s needs a label selector", "such as `--k8s job-name=train`")
        require("kubectl", "install it, and point it to the job's cluster")
        self.scope = Scope(is_exclusive=True)
        self._container = container
        self._children: dict[str, Child] = {}
        self._lock, self._is_closed = threading.Lock(), False
        self._pods = {pod.metadata.name: pod for pod in self._list(selector)}
        self.hosts = list(self._pods)

    def _list(self, selector: str) -> list[_Pod]:
        remedy = "check the selector and --namespace with `kubectl get pods --show-labels`"
        query = ["kubectl", "get", "pods", *self.options, f"--selector={selector}", "--output=json"]
        try:
            pods = msgspec.json.decode(ask(query, self.timeout, remedy), type=_Pods).items
        except msgspec.DecodeError as error:
            raise HangscopeError(f"kubectl's list of pods cannot be read ({error})") from None
        if not pods:
            raise HangscopeError(f"no pod matches {selector}", remedy)
        return pods

    def start(self, command: Sequence[str]) -> None:
        for name, pod in self._pods.items():
            if pod.status.phase == "Unknown":
                self.events.put(Line(name, b"the pod is Unknown"))
                self.events.put(Ended(name))
            elif fate := pod.fate(self._container):
                self.events.put(Gone(name, fate, "see `kubectl describe pod` and `kubectl logs`"))
            else:
                self._exec(name, [command, *self.without_shell])

    def _exec(self, pod: str, commands: list[Sequence[str]]) -> None:
        """Run the first of the commands in the pod, and try the next if the image lacks it."""
        has_spoken = is_missing = False

        def hear(line: bytes) -> None:
            nonlocal has_spoken, is_missing
            has_spoken |= wire.is_ours(line)
            is_missing |= bool(_NOT_THERE.search(line))
            self.events.put(Line(pod, line))

        def end(code: int) -> None:
            is_other_version = commands[0][0] == "hangscope"
            if commands[1:] and not has_spoken and (is_missing or is_other_version):
                self._exec(pod, commands[1:])
            else:
                self.events.put(Ended(pod, code))

        container = [f"--container={self._container}"] * bool(self._container)
        words = ["kubectl", "exec", *self.options, "--stdin", *container, pod, "--", *commands[0]]
        with self._lock:
            if not self._is_closed:
                self._children[pod] = Child(words, hear, end)

    def tell(self, lines: bytes, hosts: Collection[str] | None = None) -> None:
        with self._lock:
            for pod in self._children if hosts is None else self._children.keys() & hosts:
                self._children[pod].tell(lines)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        end_all(self._children.values())
