"""The command's first steps, which need nothing but the standard library."""

import gc
import sys

from hangscope.isolation import put_own_packages_first

_SERVING = ("--serve", "--serve-if-same")  # as one host's collector


def main() -> None:
    put_own_packages_first()
    if len(sys.argv) == 4 and sys.argv[1] == "attach" and sys.argv[2] in _SERVING:
        gc.disable()  # while it imports, as thousands of hosts may be waited for
        from hangscope.capturing.collector import serve

        gc.enable()
        return serve(sys.argv[3], needs_same_version=sys.argv[2] == "--serve-if-same")
    try:
        from hangscope import cli
    except Exception as error:
        if sys.argv[1:2] != ["run"] or "--" not in sys.argv[:-1]:
            raise
        from hangscope.watchdog.spawning import run_unwatched

        run_unwatched(sys.argv[sys.argv.index("--") + 1 :], error)
    return cli.main()


if __name__ == "__main__":
    main()
