"""Hosts on a private network. Each has its own name, address and process table, and runs sshd."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
from harness import JOBS, PYTHON, Verdict, hangscope, needs, needs_root, wait_until

needs_network = [needs_root, needs("unshare", "nsenter", "ip", "nft", "ssh", "sshd", "ssh-keygen")]
STAND_INS = Path(__file__).parent / "stand_ins"
_SPACES = ["--net", "--uts", "--mount", "--pid"]
_HEAD = """
    hostname head && ip link set lo up && ip link add lan type bridge &&
    ip addr add 192.0.2.254/24 dev lan && ip link set lan up && echo head is up &&
    exec sleep infinity
"""
# /run is private, for sshd's folder. The first process reaps orphans, as init would.
_HOST = """
    hostname "$0" && ip link set lo up && mount -t tmpfs none /run && mkdir /run/sshd || exit
    mount --bind "${2%/*}/hosts" /etc/hosts
    "$1" -D -e -f "$2" & wait
"""


def hiding(kept):
    """The words that hide this installation in a mount namespace, and give it a /tmp of its own.

    Of the real /tmp, the folder `kept` stays, and so do the tests and their Python.
    """
    programs = Path(sys.executable).parent
    packages = [Path(find_spec(name).origin).parent for name in ("hangscope", "msgspec", "pystack")]
    needed = map(Path, (kept, sys.base_prefix, sys.prefix, Path(__file__).parents[1]))
    staying = [str(path.relative_to("/tmp")) for path in needed if path.is_relative_to("/tmp")]
    script = f"""
        set -e
        if [ "$0" != /tmp ]; then
            exec 3</tmp; mount -t tmpfs none /tmp
            for path in {shlex.join(staying)}; do
                mkdir -p "/tmp/$path"
                mount --no-canonicalize --rbind "/proc/self/fd/3/$path" "/tmp/$path"
            done
        fi
        for path; do
            [ -d "$path" ] && mount -t tmpfs none "$path" || mount --bind /dev/null "$path"
        done
    """
    return ["sh", "-c", script, kept, *packages, programs / "hangscope", programs / "py-spy"]


def address(name):
    return f"192.0.2.{name.removeprefix('n')}"


class Network:
    """Hosts n1, n2 and so on, reached from `head`. Names that are not started are dead hosts."""

    def __init__(self, job, count):
        self.job, self.folder, self._first = job, job.folder, {}
        self.names = [f"n{number}" for number in range(1, count + 1)]
        self.ssh_options = ["-F", str(self.folder / "ssh_config")]
        self._configure()
        job.start(["unshare", "--net", "--uts", "sh", "-c", _HEAD]).wait_for("head is up")
        self.head = ["nsenter", "--net", "--uts", "--target", str(job.pid)]
        for name in self.names:
            self._start(name)
        wait_until(lambda: job.output.count("Server listening on 0.0.0.0") == count, "sshd")

    def _configure(self):
        folder = self.folder
        for key in ("host_key", "key"):
            subprocess.run(
                ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        (folder / "banner").write_text("Authorised use only.\nPermission denied to all others.\n")
        # What a careless profile prints, without so much as a newline.
        (folder / ".bashrc").write_text("printf 'Welcome \\377 {\"quota\": 93}'\n")
        (folder / "sshd_config").write_text(
            f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/key.pub\nStrictModes no\n"
            f"Banner {folder}/banner\nPidFile none\nUsePAM no\nPermitUserRC no\n"
            f"SetEnv HOME={folder}\nKexAlgorithms curve25519-sha256\n"
        )
        (folder / "known_hosts").write_text(f"* {(folder / 'host_key.pub').read_text()}")
        names = (f"Host n{n} alias{n}\n HostName {address(f'n{n}')}\n" for n in range(1, 254))
        (folder / "ssh_config").write_text(
            f"IdentityFile {folder}/key\nIdentitiesOnly yes\nIdentityAgent none\n"
            f"UserKnownHostsFile {folder}/known_hosts\nUpdateHostKeys no\n{''.join(names)}"
        )
        known = "".join(f"{address(name)} {name}\n" for name in self.names)
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{known}")
        (folder / "clush.conf").write_text(f"[Main]\nssh_options: {' '.join(self.ssh_options)}\n")
        (folder / "bin").mkdir()
        for program in STAND_INS.glob("*.py"):
            (script := folder / "bin" / program.stem).write_text(
                f"#!{sys.executable}\n{program.read_text()}"
            )
            script.chmod(0o755)

    def _start(self, name):
        spaces = ["--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
        sshd = [shutil.which("sshd"), self.folder / "sshd_config"]
        self.job.start(["unshare", *spaces, "sh", "-c", _HOST, name, *sshd])
        (first,) = wait_until(psutil.Process(self.job.started[-1].pid).children, name)
        self._first[name] = first

        def runs_sshd():
            # The commands that set the host up come and go meanwhile.
            with contextlib.suppress(psutil.NoSuchProcess):
                return any(child.name() == "sshd" for child in first.children())

        wait_until(runs_sshd, f"sshd of {name}")
        cable = f"link add {name} up master lan type veth peer name eth0 netns {first.pid}"
        subprocess.run([*self.head, "ip", *cable.split()], check=True)
        self.run(name, "sh", "-c", f"ip addr add {address(name)}/24 dev eth0; ip link set eth0 up")
        (self.folder / f"{name}.pid").write_text(str(first.pid))

    def on(self, name, folder="/"):
        """The words that run a command on a host."""
        return ["nsenter", *_SPACES, "--target", str(self._first[name].pid), "env", "-C", folder]

    def run(self, name, *command):
        subprocess.run([*self.on(name), *command], check=True)

    def drop(self, name, rule, hook="input"):
        """Drop the packets of a host that fit the rule, until `mend`."""
        chain = f"chain c {{ type filter hook {hook} priority 0; {rule}; }}"
        self.run(name, "nft", f"table inet test {{ {chain}; }}")

    def mend(self):
        for name in self.names:
            self.run(name, "nft", "flush ruleset")

    def processes(self, name):
        space = os.readlink(f"/proc/{self._first[name].pid}/ns/pid")
        return [p for p in psutil.process_iter() if _pid_space(p.pid) == space]

    def commands(self, name):
        found = []
        for process in self.processes(name):
            with contextlib.suppress(psutil.Error):
                found.append(" ".join(process.cmdline()))
        return found

    def file(self, name, path):
        return Path(f"/proc/{self._first[name].pid}/root{path}")

    def launch(self, job, names, each=1, *, size=None, prefix=(), env=None, port=29500):
        """Start `each` ranks of the job's script on each of these hosts."""
        for index, name in enumerate(names):
            variables = {"MASTER_ADDR": address(names[0]), "MASTER_PORT": str(port)}
            variables |= {"GLOO_SOCKET_IFNAME": "eth0", **(env or {}).get(name, {})}
            ranks = [each, index * each, size or each * len(names)]
            command = [PYTHON, JOBS / "host_ranks.py", job.script, *ranks]
            words = prefix(name) if callable(prefix) else prefix
            job.start([*self.on(name, job.folder), *words, *command], variables)
        return job

    @property
    def environment(self):
        """In which ssh has its keys, and kubectl and gcloud are stand-ins."""
        return {
            "CLUSTERSHELL_CFGDIR": str(self.folder),
            "PATH": f"{self.folder}/bin:{os.environ['PATH']}",
            "STAND_IN_FOLDER": str(self.folder),
            "XDG_CACHE_HOME": str(self.folder / "cache"),
        }

    def attach(self, *options, env=()):
        out = ["--out", self.job.out]
        variables = {**self.environment, **dict(env)}
        return hangscope("attach", *out, *options, prefix=self.head, env=variables)

    def diagnose(self, *options, **keywords):
        return Verdict(self.attach("--json", *options, **keywords))


def _pid_space(pid):
    try:
        return os.readlink(f"/proc/{pid}/ns/pid")
    except OSError:
        return None
