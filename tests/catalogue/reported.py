"""Our own small reproductions of hangs that people have reported, each named for its report."""

from harness import TORCH

from catalogue.case import PRELUDE, Case


def reported(source, code, program, **options):
    return Case(f"reported in {source}", code, program, **options)


CASES = [
    reported(
        "storaged-project/blivet#1500",
        "lock-deadlock",
        """
        import logging
        logging.basicConfig()
        tree = threading.RLock()
        class Device:
            def __str__(self):
                time.sleep(0.3)
                with tree:  # culprit
                    return "sda"
        with tree:
            Thread(target=logging.warning, args=("%s", Device())).start()
            time.sleep(0.1); ready()
            logging.warning("scanning")  # culprit
        """,
    ),
    reported(
        "python/cpython#125037",
        "lock-deadlock",
        """
        def again():
            import train  # culprit
        if __name__ == "__main__":
            import train
        else:
            thread = Thread(target=again)
            thread.start(); ready()
            thread.join()  # culprit
        """,
    ),
    reported(
        "python/cpython#126434",
        "lock-deadlock",
        """
        stop = mp.Event()
        def on_alarm(*_):
            stop.set()  # culprit
            stop.clear()
        signal.signal(signal.SIGALRM, on_alarm)
        ready()
        while True:
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            for _ in range(2000): stop.is_set()
        """,
        settle=2,
    ),
    reported(
        "itamarst/crochet#25",
        "lock-deadlock",
        """
        import gc
        class Log(queue.Queue):
            def _put(self, item):
                gc.collect()
        class Result:
            def __del__(self):
                log.put("never read")  # culprit
        log, result = Log(), Result()
        result.cycle = result
        del result
        ready()
        log.put("first")
        """,
    ),
    reported(
        "python/cpython#96971",
        "fork-inherited-lock",
        """
        from multiprocessing import resource_tracker, shared_memory
        def register():
            with resource_tracker._resource_tracker._lock:
                time.sleep(0.5)
        def work():
            shared_memory.SharedMemory(f"case{os.getpid()}", True, 1)  # culprit
        Thread(target=register).start(); time.sleep(0.1)
        child = mp.Process(target=work)
        child.start(); time.sleep(0.5); os.unlink(f"/dev/shm/case{child.pid}"); ready()
        child.join()
        """,
    ),
    reported(
        "pytorch/pytorch#41197",
        "fork-inherited-lock",
        """
        torch.set_num_threads(2)
        torch.zeros(2000, 2000).add_(1)
        def work():
            torch.zeros(2000, 2000).add_(1)  # culprit
        child = mp.Process(target=work)
        child.start(); ready()
        child.join()
        """,
        prelude=PRELUDE + TORCH,
        settle=2,
    ),
    reported(
        "python/cpython#96062",
        "lock-held",
        """
        pool = mp.Pool(1)
        os.kill(pool.apply(time.sleep, [0.2]) or time.sleep(0.2) or pool._pool[0].pid, 9)
        time.sleep(0.5); ready()
        pool.apply(abs, [1])  # culprit
        """,
    ),
    reported(
        "localstack/localstack#1101",
        "pipe-full",
        """
        child = subprocess.Popen("yes | head -c 1000000", shell=True, stdout=subprocess.PIPE)
        ready()
        child.wait()  # culprit
        """,
        says="communicate()",
    ),
    reported(
        "python/cpython#91594",
        "pipe-full",
        """
        def fill(items):
            for number in range(10_000):
                items.put(number)
        items = mp.Queue()
        child = mp.Process(target=fill, args=(items,))
        child.start(); items.get(); ready()
        child.join()  # culprit
        """,
        settle=1,
    ),
    reported(
        "Opentrons/opentrons#12970",
        "exit-blocked",
        """
        import asyncio, atexit, concurrent.futures
        loop = asyncio.new_event_loop()
        def serve():
            loop.run_forever()  # culprit
        concurrent.futures.ThreadPoolExecutor().submit(serve)
        atexit.register(loop.call_soon_threadsafe, loop.stop)
        ready()
        """,
    ),
    reported(
        "pytorch/pytorch#189245",
        "file-lock",
        """
        from torch.utils.cpp_extension import load
        os.mkdir("build"); open("build/lock", "w").close(); open("op.cpp", "w").close()
        ready()
        load("op", ["op.cpp"], build_directory="build")  # culprit
        """,
        prelude=PRELUDE + TORCH,
        settle=1,
    ),
    reported(
        "pytorch/torchtitan#652",
        "terminal-wait",
        """
        keyboard = os.pipe(); os.dup2(keyboard[0], 0)
        sys.stdin = sys.__stdin__ = open(0)
        ready()
        dist.breakpoint(rank=1)  # culprit
        """,
        ranks=2,
        settle=2,
    ),
    reported(
        "pytorch/pytorch#173608",
        "rendezvous-incomplete",
        """
        if rank != 1:
            dist.new_group([0, 2], use_local_synchronization=True)
        ready()
        dist.new_group([0, 1, 2], use_local_synchronization=True)
        """,
        says="different numbers of groups",
        ranks=3,
    ),
    reported(
        "sqlmapproject/sqlmap#3209",
        "gil-held",
        """
        import re
        def tamper():
            time.sleep(0.1)
            re.sub("(a+)+$", "", "a" * 99 + "!")  # culprit
        thread = Thread(target=tamper)
        thread.start(); ready()
        thread.join(1)
        """,
        settle=1.5,
        status="slow",
    ),
    reported(
        "python/cpython#140900",
        "worker-lost",
        """
        from concurrent.futures import ProcessPoolExecutor
        if __name__ == "__main__":
            with ProcessPoolExecutor(1, max_tasks_per_child=2) as pool:  # culprit
                [pool.submit(abs, n) for n in range(10)]
                ready()
        """,
        settle=3,
    ),
]
