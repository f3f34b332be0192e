"""Choosing what a capture keeps of a frame's variables: the few that rules need."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from hangscope import frames as known
from hangscope.collectors.redact import Redactor, is_secret_name
from hangscope.collectors.spy_format import SpyFrame, SpyLocal
from hangscope.memory.objects import Interpreter
from hangscope.memory.reader import Unreadable
from hangscope.model.capture import Block, Frame, Group, Site
from hangscope.model.ranks import RankSet
from hangscope.plugins.torch.facts import C10D, SPAWNER
from hangscope.plugins.torch_xla.facts import XLA_LOADER, XLA_NEXT_BATCH, XLA_REPLICAS, XLA_SPAWNED

_LIBRARY_INTEGERS = [
    (C10D, {"src", "dst", "group_src", "group_dst", "tag", "rank", "world_size"}),
    (known.SPAWNED_RANK, {"i"}),
    (SPAWNER, {"nprocs"}),
    (XLA_REPLICAS, {"local_rank", "num_threads"}),
]
# Whom a join waits for: the attribute of `self` that says so, and the name to keep it under.
_JOINED = [
    (known.THREAD_JOIN, "_native_id", "tid"),
    (known.PROCESS_JOIN, "pid", "pid"),
    (known.SUBPROCESS_WAIT, "pid", "pid"),
]
_XLA_LOADERS = [XLA_NEXT_BATCH, XLA_LOADER]
_STEP_NAMES = {"step", "global_step", "epoch", "iteration", "iter_num", "batch_idx"}
_SMALL_INTEGER = re.compile(r"-?\d{1,9}")
_NUMBER = re.compile(r"-?\d[\d.e+-]*")


class Reading(NamedTuple):
    stack: list[Frame]
    fingerprint: Hashable  # changes when the user's variables do
    integers: dict[Hashable, str]  # the user's, by frame and name; never saved


@dataclass
class StackReader:
    """Turns the py-spy frames of one process into the model's."""

    interpreter: Interpreter | None
    groups: Mapping[int, Group]
    site_of: Callable[[Frame], Site | None]
    redactor: Redactor
    keep_all: bool

    def read(self, spied: list[SpyFrame]) -> Reading:
        stack = [Frame(frame.filename, frame.line, frame.name) for frame in reversed(spied)]
        own = {id(frame) for frame in known.user_frames(stack)}
        fingerprint: list[Hashable] = []
        integers: dict[Hashable, str] = {}
        for index, (frame, raw) in enumerate(zip(stack, reversed(spied), strict=True)):
            variables = {variable.name: variable for variable in raw.locals or ()}
            values = {name: variable.repr or "" for name, variable in variables.items()}
            self.redactor.learn((n, v.strip('"')) for n, v in values.items() if v.startswith('"'))
            if self.keep_all:
                frame.locals = {n: self.redactor.local(n, value) for n, value in values.items()}
            if index and XLA_SPAWNED.matches(stack[index - 1]):
                first = next((value for name, value in values.items() if name != "self"), "")
                _keep_integers(frame, {"ordinal": first.lstrip("-")}, {"ordinal"})
            with contextlib.suppress(Unreadable):
                if id(frame) not in own:
                    self._keep_library_variables(frame, variables)
                    continue
                # Another thread may fill a list while this one waits, so only identity counts.
                fingerprint += [
                    variable.repr if _NUMBER.fullmatch(variable.repr or "") else variable.addr
                    for variable in variables.values()
                ]
                fingerprint += self._keep_counters(frame, values)
                for name, value in values.items():
                    if value.isdecimal():
                        integers[index, frame.function, name] = value
        return Reading(stack, tuple(fingerprint), integers)

    def _keep_counters(self, frame: Frame, values: dict[str, str]) -> list[Hashable]:
        site = self.site_of(frame)
        names = _STEP_NAMES.union(*map(_telling_names, site.blocks)) if site else set()
        addresses: list[Hashable] = []
        if frame.function == "<module>" and self.interpreter:
            script = self.interpreter.module("__main__")
            for name, address in script.items():
                if (number := self.interpreter.integer(address)) is not None:
                    values[name] = str(number)
                    addresses.append(number)
                elif name in names:
                    addresses.append(address)
                elif is_secret_name(name):
                    self.redactor.learn([(name, self.interpreter.string(address) or "")])
        _keep_integers(frame, values, {name for name in names if not is_secret_name(name)})
        return addresses

    def _keep_library_variables(self, frame: Frame, variables: dict[str, SpyLocal]) -> None:
        for pattern, names in _LIBRARY_INTEGERS:
            if pattern.matches(frame):
                _keep_integers(frame, {n: v.repr or "" for n, v in variables.items()}, names)
        if C10D.matches(frame):
            if not variables and len(self.groups) > 1:
                frame.locals["group"] = ""  # read without locals, so it may be any
            self._keep_group(frame, variables)
        if "self" in variables and any(pattern.matches(frame) for pattern in _XLA_LOADERS):
            frame.locals["loader"] = hex(variables["self"].addr)
        for pattern, attribute, name in _JOINED:
            if pattern.matches(frame) and self.interpreter and "self" in variables:
                address = self.interpreter.attributes(variables["self"].addr).get(attribute)
                if address and (number := self.interpreter.integer(address)):
                    frame.locals[name] = str(number)

    def _keep_group(self, frame: Frame, variables: dict[str, SpyLocal]) -> None:
        if (group := variables.get("group")) and group.repr != "None":
            frame.locals["group"] = (
                self.groups[group.addr].name if group.addr in self.groups else ""
            )
        if (method := variables.get("init_method")) and (method.repr or "").startswith('"tcp://'):
            frame.locals["init_method"] = self.redactor.address((method.repr or "").strip('"'))
        if (ranks := variables.get("ranks")) and self.interpreter:
            members = map(self.interpreter.integer, self.interpreter.elements(ranks.addr))
            with contextlib.suppress(ValueError):
                frame.locals["ranks"] = str(RankSet(m for m in members if m is not None))


def _telling_names(block: Block) -> list[str]:
    """Those whose values say how far a loop has come, or whether it can end."""
    is_decidable = block.steps is not None or block.only_computes
    return [*block.tested, *(block.steps or ())] if is_decidable else block.counters


def _keep_integers(frame: Frame, values: Mapping[str, str], names: set[str]) -> None:
    for name in sorted(names & values.keys()):
        if _SMALL_INTEGER.fullmatch(values[name]):
            frame.locals[name] = values[name]
