"""A loop spins on a flag that nothing sets."""


class Loader:
    is_ready = False


if __name__ == "__main__":
    loader = Loader()
    print("the job is ready", flush=True)
    while not loader.is_ready:
        pass
