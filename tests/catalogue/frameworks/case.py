import textwrap
from collections.abc import Callable
from dataclasses import dataclass

from harness import PYTHON, READY, framework_variables, free_port, torchrun

from catalogue.case import START_SECONDS, Case


def accelerate_launch(ranks):
    # --multi_gpu is what makes it start several processes; the program then asks for the CPU.
    options = ["--multi_gpu", f"--num_processes={ranks}", f"--main_process_port={free_port()}"]
    return [PYTHON, "-m", "accelerate.commands.accelerate_cli", "launch", *options, "train.py"]


def python(_):
    return [PYTHON, "train.py"]


def restarting(ranks):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return torchrun(ranks, *meeting, "--max-restarts=1")


@dataclass(frozen=True)
class FrameworkCase(Case):
    """`says` is the fix in the framework's terms, and `blames` the culprits' ranks."""

    launcher: Callable = torchrun
    blames: tuple = ()
    timeout: int = 10
    can_run = True  # its launcher is a module of the job's Python, not a program to look for

    @property
    def source(self):
        return READY + textwrap.dedent(self.prelude) + textwrap.dedent(self.program)

    def start(self, job, prefix=()):
        job.script.write_text(self.source)
        job.start([*prefix, *self.launcher(self.ranks)], framework_variables(job))
        return job.wait_ready(self.ranks or 1, START_SECONDS)

    def judge(self, verdict):
        """Also `general advice`, where all is right but the fix."""
        result = self.judge_cause(verdict)
        blamed = {c["rank"] for finding in verdict.findings for c in finding["culprits"]} - {None}
        if self.code and not blamed <= set(self.blames):
            return "wrong culprit"
        if result != "right" or blamed != set(self.blames):
            return "missed" if result == "right" else result
        advice = " ".join(line for finding in verdict.findings for line in finding["help"])
        return "right" if self.says in advice else "general advice"


def framework(title, prelude, launcher=torchrun, ranks=2):
    def case(name, code, program, says, blames=(0, 1), **options):
        options = {"ranks": ranks, "launcher": launcher, "prelude": prelude, **options}
        return FrameworkCase(f"{title}: {name}", code, program, says, blames=blames, **options)

    return case
