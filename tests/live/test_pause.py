"""A native stack costs a thread nothing, in whichever system call it is."""

import os
import sys
import time

import psutil
import pytest
from harness import JOBS, PYTHON, needs, needs_root, wait_until

from hangscope.collectors.live import native
from hangscope.collectors.live.syscalls import read_syscall
from hangscope.collectors.live.thread_copies import RESUMED
from hangscope.system import procfs
from hangscope.system.helpers import Helpers

pytestmark = needs("cc")
SECONDS = 4
HEADERS = """
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
static void nothing(int number) {}
static int child(int seconds) { return fork() ?: (sleep(seconds), _exit(0), 0); }
static char data[1 << 20];
"""
VARIABLES = f"""
    int seconds = {SECONDS}, word = 0, ends[2], pair[2];
    struct timespec span = {{seconds, 0}}; struct timeval limit = {{seconds, 0}};
    sigset_t none; sigemptyset(&none); signal(SIGALRM, nothing);
    pipe(ends); socketpair(AF_UNIX, SOCK_STREAM, 0, pair);
    struct pollfd polled = {{ends[0], POLLIN}}; fd_set set; FD_ZERO(&set); FD_SET(ends[0], &set);
    struct epoll_event event; siginfo_t info;
"""
# Each takes that many seconds, and is true if it ends as it should. Its first word is its name.
PAUSED = {
    "futex": "syscall(SYS_futex, &word, FUTEX_WAIT, 0, &span) < 0 && errno == ETIMEDOUT",
    "futex without a timeout": """siginterrupt(SIGALRM, 1), alarm(seconds),
        syscall(SYS_futex, &word, FUTEX_WAIT, 0, 0)""",
    "sleep": "nanosleep(&span, 0) == 0",
    "sleep until": """clock_gettime(CLOCK_MONOTONIC, &span), span.tv_sec += seconds,
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &span, 0) == 0""",
    "sleep by select": "select(0, 0, 0, 0, &limit) == 0",
    "poll": "poll(&polled, 1, 1000 * seconds) == 0",
    "poll with a mask": "ppoll(&polled, 1, &span, &none) == 0",
    "select": "select(ends[0] + 1, &set, 0, 0, &limit) == 0",
    "pause": "alarm(seconds), pause()",
    "sigsuspend": "alarm(seconds), sigsuspend(&none)",
    "wait4": "wait4(child(seconds), 0, 0, 0) > 0",
    "waitid": "waitid(P_PID, child(seconds), &info, WEXITED) == 0",
}
READ_ASLEEP = {
    "epoll_wait": "epoll_wait(epoll_create(1), &event, 1, 1000 * seconds) == 0",
    "sigtimedwait": "sigtimedwait(&none, 0, &span) < 0 && errno == EAGAIN",
    "read": """setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit),
        read(pair[0], data, 1) < 0 && errno == EAGAIN""",
    "write": """fork() || (sleep(seconds), close(ends[1]), ({ while (read(ends[0], data, 999)); }),
        _exit(0), 0), write(ends[1], data, sizeof data) == sizeof data""",
}


def test_every_call_that_is_paused_is_tried():
    assert {name.split()[0] for name in PAUSED} == RESUMED


def start(script, c_library, body, **options):
    library = c_library(f"{HEADERS} int block(void) {{ {VARIABLES} return ({body}) != 0; }}")
    program = f"""
        import ctypes
        block = ctypes.CDLL("{library}").block
        began = time.monotonic(); ready()
        is_right = block()
        print("ended", is_right, time.monotonic() - began >= {SECONDS}, flush=True)
    """
    return script(program, **options)


def native_stack(pid):
    """Its symbols, and whether its thread was woken for them."""

    def switches():
        return procfs.fields(f"/proc/{pid}/status")["voluntary_ctxt_switches"]

    before = switches()
    with Helpers() as helpers:
        frames = native.read_native_stacks({pid: ()}, helpers)[pid].threads.get(pid, [])
    return [frame.symbol for frame in frames], switches() != before


@pytest.mark.quick_variants("futex without", "epoll_wait", "write")
@pytest.mark.parametrize("name", [*PAUSED, *READ_ASLEEP])
def test_a_call_ends_as_it_would_have(script, c_library, name):
    job = start(script, c_library, (PAUSED | READ_ASLEEP)[name])
    assert read_syscall(job.pid, job.pid, None).name == name.split()[0]
    symbols, was_paused = native_stack(job.pid)
    assert ("block" in symbols, was_paused) == (True, name in PAUSED)
    job.wait_for("ended 1 True")


def test_a_thread_that_spins_is_paused(script, c_library):
    job = start(script, c_library, "({ for (volatile int on = 1; on;); 1; })")
    symbols, was_paused = native_stack(job.pid)
    assert ("block" in symbols, was_paused) == (True, True)


def test_a_thread_that_runs_in_one_long_call_is_not(script, c_library):
    body = """({ long size = 1 << 30; int device = open("/dev/urandom", O_RDONLY), is_whole = 1;
        char *place = mmap(0, size, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        while (access("stop", F_OK)) is_whole &= read(device, place, size) == size;
        is_whole; })"""
    job = start(script, c_library, body)
    native_stack(job.pid)
    (job.folder / "stop").touch()
    job.wait_for("ended 1")


def test_a_thread_that_keeps_writing_loses_nothing(new_job):
    job = new_job().write("""
        import threading
        def stream():
            while not os.path.exists("stop"):
                if os.write(1, bytes(4 << 20)) < 4 << 20:
                    os._exit(1)
            os._exit(0)
        threading.Thread(target=stream).start()
        gate = threading.Lock()
        with gate:
            with gate:
                pass
    """)
    reader, writer = os.pipe()
    job.start([PYTHON, "train.py"], stdout=writer).start(["wc", "-c"], stdin=reader)
    os.close(reader), os.close(writer)
    wait_until(lambda: psutil.Process(job.pid).num_threads() == 2, "the thread")
    for _ in range(5):
        native_stack(job.pid)
    assert job.diagnose().status == "hang"
    (job.folder / "stop").touch()
    assert job.exit_code() == 0


@needs_root
@needs("unshare")
@pytest.mark.skipif(not os.path.exists("/dev/fuse"), reason="needs FUSE")
def test_a_slow_mount_is_sent_no_interrupt(script, c_library):
    mount = ["unshare", "--mount", sys.executable, JOBS / "slow_mount.py", "data"]
    job = start(script, c_library, 'open("data/shard", O_RDONLY)', prefix=mount)
    symbols, was_paused = native_stack(int(job.output.split()[0]))
    time.sleep(1)
    assert ("block" in symbols, was_paused, "ended" in job.output) == (True, False, False)
