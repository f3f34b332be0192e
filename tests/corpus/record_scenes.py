"""Run the tests that scenes.toml names, and store the capture that has each scene's answer."""

import argparse
import sys
import tempfile
from pathlib import Path

import pytest

from corpus import SCENE, update_set
from corpus.anonymous import bundle_files
from corpus.replay import verdict_of
from corpus.scenes import SCENES
from hangscope.analyzers.job import Job
from hangscope.model import bundle
from hangscope.verdict import diagnose

_TESTS = Path(__file__).resolve().parents[1]


class Keeper:
    """A pytest plug-in that looks through the captures of each test that passes."""

    def __init__(self, scenes, folder):
        self.missing, self.kept = list(scenes), {}
        self._folder, self._seen = folder, set()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item):
        captures, index = [], Job.__init__

        def index_and_note(job, capture, *arguments, **options):
            captures.append(capture)
            index(job, capture, *arguments, **options)

        self._new_bundles()
        # A test either diagnoses a capture in this process, or has a command save a bundle.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Job, "__init__", index_and_note)
            result = yield
        captures += map(bundle.load, self._new_bundles())
        self._keep(item.nodeid.removeprefix("tests/"), captures)
        return result

    def _new_bundles(self):
        new = {path.parent for path in self._folder.rglob(bundle.MANIFEST)} - self._seen
        self._seen |= new
        return sorted(new)

    def _keep(self, test, captures):
        for scene in [s for s in self.missing if s.test in (test, test.partition("[")[0])]:
            fitting = (c for c in captures if scene.judge(verdict_of(diagnose(c))) == "right")
            if capture := next(fitting, None):
                self.kept[scene.slug] = bundle_files(capture, self._folder, SCENE)
                self.missing.remove(scene)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="record only scenes whose names have one of these")
    words = parser.parse_args().words or [""]
    chosen = [scene for scene in SCENES if any(w in scene.name or w == scene.slug for w in words)]
    if not chosen:
        return
    tests = sorted({f"{_TESTS}/{scene.test}" for scene in chosen})
    with tempfile.TemporaryDirectory() as scratch:
        keeper = Keeper(chosen, Path(scratch, "tests").resolve())
        options = ["-q", "-m", "", "--numprocesses=0", f"--basetemp={scratch}/tests"]
        pytest.main([*tests, *options], plugins=[keeper])
    update_set("scenes", keeper.kept, SCENES)
    for scene in keeper.missing:
        print(f"not recorded, since no passing test made such a capture: {scene.name}")
    sys.exit(bool(keeper.missing))


if __name__ == "__main__":
    main()
