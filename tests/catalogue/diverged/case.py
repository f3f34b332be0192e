from dataclasses import dataclass

from harness import JOBS, PYTHON

from catalogue.frameworks.case import FrameworkCase

_SHOWN = 3  # a reason counts if it is among the first differences


def forked(ranks):
    return [PYTHON, JOBS / "fork_ranks.py", "train.py", ranks]


@dataclass(frozen=True)
class DivergedCase(FrameworkCase):
    """`blames` are the ranks that went astray.

    A right report names one of `reasons`: in one of its first differences, or as an exception.
    """

    reasons: tuple = ()

    def judge(self, verdict):
        """Also `no reason`, where the culprits are right and nothing says why they strayed."""
        if self.code is None:
            return self.judge_cause(verdict)
        if verdict.status == "healthy":
            return "called healthy"
        blamed = {c["rank"] for finding in verdict.findings for c in finding["culprits"]}
        if not blamed <= set(self.blames):
            return "wrong culprit"
        if verdict.status not in ("hang", "failed") or blamed != set(self.blames):
            return "missed"
        first = verdict.findings[0]
        said = [
            first["summary"],
            *(
                f"{d['name']} {[own['value'] for own in d['values']]}"
                for d in first.get("differences", [])[:_SHOWN]
            ),
        ]
        return (
            "right" if any(word in text for word in self.reasons for text in said) else "no reason"
        )


def diverged(name, blames, reasons, program, ranks=3, launcher=forked, **options):
    options = {"ranks": ranks, "launcher": launcher, "prelude": "", **options}
    options.setdefault("timeout", 4 if launcher is forked else 10)
    return DivergedCase(name, "diverged", program, blames=blames, reasons=reasons, **options)
