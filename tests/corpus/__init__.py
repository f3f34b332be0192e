"""Bundles of programs with a known answer, recorded once so that tests need no live job.

Each set is one archive. In it, a case has a folder with its program and a bundle for each command.
`run` leaves none where it had nothing to report.
"""

import io
import tarfile
from pathlib import Path

from catalogue import CASES, frameworks, gpu, nccl, nccl_reported
from catalogue.generated import generate

PROGRAM = "train.py"
SETS = {
    "catalogue": CASES,
    "generated": [generate(seed, 60) for seed in range(100)],
    "frameworks": frameworks.CASES,
    "nccl": nccl.CASES + nccl_reported.CASES,
    "gpu": gpu.CASES,
}


def _archive(name):
    return Path(__file__).with_name(f"{name}.tar.xz")


def read_set(name):
    """For each case's slug, its files by name."""
    cases = {}
    if _archive(name).exists():
        with tarfile.open(_archive(name)) as archive:
            for member in archive:
                slug, _, file = member.name.partition("/")
                cases.setdefault(slug, {})[file] = archive.extractfile(member).read()
    return cases


def write_set(name, cases):
    with tarfile.open(_archive(name), "w:xz", preset=9) as archive:
        for slug, files in sorted(cases.items()):
            for file, content in sorted(files.items()):
                member = tarfile.TarInfo(f"{slug}/{file}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
