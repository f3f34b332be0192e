"""Diagnosing the stored captures in this process, and scoring them against their known answers."""

from functools import cache
from subprocess import CompletedProcess
from typing import NamedTuple

from catalogue import Case
from catalogue.trial import COMMANDS
from harness import Verdict

from corpus import SCENE, SETS, read_set
from corpus.scenes import SCENES, Scene
from hangscope.model import bundle
from hangscope.model.capture import Capture
from hangscope.report.json_report import to_json
from hangscope.verdict import diagnose

stored = cache(read_set)


class Recording(NamedTuple):
    name: str
    capture: Capture
    answer: Case | Scene  # its `judge(verdict_of(diagnosis))` is "right", or says what is wrong


def recordings():
    """Yield every capture of the corpus, with its name and its known answer."""
    for name, cases in SETS.items():
        for case in cases:
            files = stored(name).get(case.slug, {})
            for command in COMMANDS:
                if capture := capture_in(files, command):
                    yield Recording(f"{name}/{case.name}/{command}", capture, case)
    for scene in SCENES:
        if capture := capture_of(scene):
            yield Recording(f"scenes/{scene.name}", capture, scene)


def capture_of(scene):
    return capture_in(stored("scenes").get(scene.slug, {}), SCENE)


def capture_in(files, command):
    """Read the command's bundle among a case's files, or return None if it saved none."""
    own = {
        name.removeprefix(f"{command}/"): lambda content=content: content
        for name, content in files.items()
        if name.startswith(f"{command}/")
    }
    return bundle.read(own) if own else None


def verdict_of(diagnosis):
    return Verdict(CompletedProcess([], None, to_json(diagnosis)))


def outcome(case, command, capture):
    """Score what the command made of the case, and under `run` also whether it would be killed."""
    if capture is None:
        return "right" if command == "run" and case.code is None else "no bundle"
    diagnosis = diagnose(capture)
    result = case.judge(verdict_of(diagnosis))
    if command != "run":
        return result
    is_killed = diagnosis.is_fatal
    if case.code is None:
        return "killed" if is_killed else result
    is_left = result == "right" and case.status == "hang" and not is_killed
    return "left running" if is_left else result
