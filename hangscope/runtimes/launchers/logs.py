"""What launchers, schedulers and the kernel print of the ranks that they start and end."""

from __future__ import annotations

import re

from hangscope.analyzers.meanings import Meaning, Weight
from hangscope.forms import Form

# torchrun's own pid or thread, which tells the launchers in one log apart: torch 2.3 and later.
LAUNCHER_TAG = re.compile(r"[IWE]\d{4} [\d:.]+ +(?P<launcher>\d+) ")
_SIZE = r"(?P<size>\d{1,7})\b"
_BUNDLE = r"'?(?P<path>[^'\s].{0,500}?incident-[\d-]+|incident-[\d-]+)(?:'|\s|$)"

FORMS = [
    # torchrun, 1.13 to 2.14
    Form("closing", "closing signal", r"Sending process (?P<pid>\d+) closing signal"),
    Form(
        "failed",
        "failed (exitcode",
        r"failed \(exitcode: (?P<status>-?\d+)\) local_rank: (?P<local>\d+) \(pid: (?P<pid>\d+)\)",
    ),
    Form(
        "summary",
        "host      :",
        r"\bhost : (?P<host>\S+)\s.{0,100}?\brank : (?P<rank>\d+) \(local_rank: (?P<local>\d+)\)"
        r".{0,100}?exitcode : (?P<status>-?\d+) \(pid: (?P<pid>\d+)\)",
        lines=3,
    ),
    Form("blamed", "first observed failure", r"failure\):.*?rank : (?P<rank>\d+)", lines=6),
    Form("start", "will restart worker group"),
    Form("start", "Starting worker group"),
    Form("start", "Setting OMP_NUM_THREADS environment variable"),
    Form("cancelled", "death signal, shutting down workers"),
    # torch.multiprocessing.spawn
    Form("closing", "Terminating process", r"Terminating process (?P<pid>\d+) via signal"),
    Form("label", "terminated with the following", r"Process (?P<local>\d+) terminated with"),
    Form(
        "died",
        "terminated with",
        r"process (?P<local>\d+) terminated with (?:signal (?P<how>\w+)|exit code (?P<status>\d+))",
    ),
    # Slurm
    Form(
        "died",
        "srun: error:",
        r"srun: error: (?P<host>[\w.-]+): tasks? (?P<tasks>\d[\d,-]*):"
        r" (?:Exited with exit code (?P<status>\d+)|(?P<how>[A-Z][A-Za-z\s]+))",
    ),
    Form("out of memory", "oom_kill event"),
    Form("out of memory", "oom-kill event"),
    Form("out of memory", "OOMKilled", r"OOMKilled(?!\W{1,4}[Ff]alse)"),  # Kubernetes
    Form("time limit", "DUE TO TIME LIMIT"),
    Form("job ended", "*** JOB ", r"JOB \d+ ON \S+ CANCELLED"),
    Form("preempted", "DUE TO PREEMPTION"),
    Form("node failed", "DUE TO NODE FAILURE"),
    Form("node failed", "Node failure on", r"Node failure on (?P<host>[\w.-]+)"),
    Form("cancelled", "CANCELLED AT"),
    Form("cancelled", "srun: Terminating"),
    # DeepSpeed
    Form("cancelled", "Killing subprocess"),
    # The command in this line is always the last rank's, whichever it was that died.
    Form("signalled", "exits with return code", r"return code = -(?P<signal>4|7|8|9|11)\b"),
    # Lightning
    Form(
        "died",
        "Child process with PID",
        r"\[rank: (?P<local>\d+)\] Child .{0,40}terminated with code (?P<status>-?\d+)",
    ),
    # Open MPI
    Form(
        "died",
        "noticed that process rank",
        r"process rank (?P<tasks>\d+) with PID \d+ on node (?P<host>\S+?) exited on signal"
        r" (?P<signal>\d+)",
    ),
    Form(
        "died",
        "MPI_ABORT was invoked",
        r"on rank (?P<tasks>\d+) in communicator MPI_COMM_WORLD.{0,60}?rrorcode:? (?P<status>\d+)",
        lines=3,
    ),
    # hangscope's own watchdog
    Form("incident", "hangscope view", f"view {_BUNDLE}", lines=1),
    Form("incident", "has the report, saved in", f"saved in {_BUNDLE}", lines=1),
    # Linux, and a shell
    *(
        Form("killed", how, rf"^(?P<how>{how})(?: \(core dumped\))?$", lines=1)
        for how in ("Killed", "Segmentation fault", "Bus error")
    ),
    Form("died", "Killed process", r"(?P<how>[Oo]ut of memory): Killed process (?P<pid>\d+)"),
    Form("died", "segfault at", r"python[\d.]*\[(?P<pid>\d+)\]: (?P<how>segfault) at"),
    # How many ranks there are: Accelerate, Lightning, Megatron, DeepSpeed, and people's own lines.
    Form("size", "Num processes", f"Num processes: {_SIZE}", lines=1),
    Form("size", "MEMBER:", rf"GLOBAL_RANK: \d+, MEMBER: \d+/{_SIZE}", lines=1),
    Form("size", "world size", f"world size(?::|=|is) {_SIZE}", lines=1),
    Form("size", "world_size", rf"(?<![a-z]_)\b(?:dist_)?world_size'? [:=] {_SIZE}", lines=1),
    Form("size", "WORLD_SIZE", rf"\bWORLD_SIZE'? [:=] '?{_SIZE}", lines=1),
]

MEANINGS = [
    Meaning(
        "signalled",
        Weight.FAILURE,
        "rank-exited",
        "failed",
        "likely",
        "a rank died of signal {signal}, and DeepSpeed's launcher does not say which",
        "`dmesg` on that host shows an out-of-memory kill or a segfault",
    ),
    Meaning(
        "out of memory",
        Weight.OVER_NAMELESS,
        "rank-exited",
        "failed",
        "likely",
        "a process of the job was killed for lack of memory",
        "ask for more memory, or use fewer DataLoader workers; `dmesg` names the process",
        "environment",
    ),
    Meaning(
        "node failed",
        Weight.OVER_NAMELESS,
        "rank-exited",
        "failed",
        "likely",
        "a node of the job failed",
        "run it on other nodes",
        "host",
        bad_hosts="host",
    ),
]
