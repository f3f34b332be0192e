"""Captures that other tests make, with the answers that those tests assert.

They bring into the corpus what the catalogue cannot run: JAX, TPUs, many hosts, Slurm, stragglers,
logs and dumps. scenes.toml lists them.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import msgspec

from hangscope.model.ranks import RankSet


@dataclass(frozen=True)
class Scene:
    test: str  # pytest's id, within tests/
    status: str
    codes: tuple = ()
    ranks: str = ""  # of the culprits

    @property
    def name(self):
        return f"{self.test} ({' '.join([self.status, *self.codes])})"

    @property
    def slug(self):
        return re.sub(r"\W+", "-", self.name).strip("-")

    def judge(self, verdict):
        """Score a verdict in the words that the catalogue's cases use."""
        culprits = [culprit for finding in verdict.findings for culprit in finding["culprits"]]
        blamed = {culprit["rank"] for culprit in culprits} - {None}
        expected = set(RankSet.parse(self.ranks))
        codes = tuple(finding["code"] for finding in verdict.findings)
        if (verdict.status, codes, blamed) == (self.status, tuple(self.codes), expected):
            return "right"
        if self.status == "healthy":
            return "undecided" if verdict.status == "inconclusive" else "false alarm"
        if verdict.status == "healthy":
            return "called healthy"
        return "missed" if blamed <= expected else "wrong culprit"


_LISTED = msgspec.toml.decode(Path(__file__).with_name("scenes.toml").read_bytes())
SCENES = [Scene(test, **answer) for test, answers in _LISTED.items() for answer in answers]
