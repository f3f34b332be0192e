"""Pods, through one `kubectl exec` each."""

from __future__ import annotations

from collections.abc import Sequence

import msgspec

from hangscope.collectors.hosts.child import Child, end_all
from hangscope.collectors.hosts.messages import Scope
from hangscope.collectors.hosts.transport import (
    Ended,
    Line,
    Transport,
    ask,
    require,
)
from hangscope.errors import HangscopeError


class _Metadata(msgspec.Struct):
    name: str


class _Status(msgspec.Struct):
    phase: str = "Running"


class _Pod(msgspec.Struct):
    metadata: _Metadata
    status: _Status = msgspec.field(default_factory=_Status)


class _Pods(msgspec.Struct):
    items: list[_Pod]


class Kubernetes(Transport):
    access_remedy = "check `kubectl auth can-i create pods/exec`, and --container"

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
        self._container = [f"--container={container}"] * bool(container)
        self._children: list[Child] = []
        self._phases = self._pods(selector)
        self.hosts = list(self._phases)

    def _pods(self, selector: str) -> dict[str, str]:
        remedy = "check the selector and --namespace with `kubectl get pods --show-labels`"
        query = ["kubectl", "get", "pods", *self.options, f"--selector={selector}", "--output=json"]
        try:
            pods = msgspec.json.decode(ask(query, self.timeout, remedy), type=_Pods).items
        except msgspec.DecodeError as error:
            raise HangscopeError(f"kubectl's list of pods cannot be read ({error})") from None
        if not pods:
            raise HangscopeError(f"no pod matches {selector}", remedy)
        return {pod.metadata.name: pod.status.phase for pod in pods}

    def hangscope(self) -> list[str]:
        return ["hangscope"]  # exec has the image's PATH, and the image may have no shell

    def start(self, command: Sequence[str]) -> None:
        for pod, phase in self._phases.items():
            if phase == "Running":
                self._exec(pod, command)
            else:
                self.events.put(Line(pod, f"the pod is {phase}".encode()))
                self.events.put(Ended(pod))

    def _exec(self, pod: str, command: Sequence[str]) -> None:
        words = ["kubectl", "exec", *self.options, "--stdin", *self._container, pod, "--", *command]
        self._children.append(
            Child(
                words,
                lambda line: self.events.put(Line(pod, line)),
                lambda code: self.events.put(Ended(pod, code)),
            )
        )

    def tell(self, lines: bytes) -> None:
        for child in self._children:
            child.tell(lines)

    def close(self) -> None:
        end_all(self._children)
