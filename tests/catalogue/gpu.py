"""Programs for one real GPU. NVML cannot tell two of them apart, so they run one at a time."""

from catalogue.case import NO_CAUSE, PRELUDE, Case

_TORCH = PRELUDE + "import torch; a = torch.randn(8192, 8192).cuda(); (a @ a).sum().item()\n"
_JAX = PRELUDE + "os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] = 'false'\n"
_JAX += "import jax, jax.numpy as jnp; a = jnp.ones((8192, 8192)); (a @ a).block_until_ready()\n"

CASES = [
    Case(
        "a kernel that never ends",
        "device-stalled",
        """
        ready(); torch.cuda._sleep(10**15)
        torch.cuda.synchronize()  # culprit
        """,
        prelude=_TORCH,
        settle=2,
    ),
    Case(
        "a kernel that never ends, under backward",
        "device-stalled",
        """
        class Spin(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x * 2)
            @staticmethod
            def backward(context, gradient):
                torch.cuda._sleep(10**15)
                return gradient * gradient.sum().item()  # culprit
        loss = Spin.apply(a.requires_grad_()).sum(); ready()
        loss.backward()
        """,
        prelude=_TORCH,
        settle=2,
    ),
    Case(
        "a long queue of kernels",
        None,
        """
        ready()
        while True:
            for _ in range(900):
                a @ a
            torch.cuda.synchronize()
        """,
        prelude=_TORCH,
    ),
    Case(
        "steps that replay a CUDA graph",
        None,
        """
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            b = (a @ a).sum()
        ready()
        for step in range(10**9):
            graph.replay(); b.item()
        """,
        prelude=_TORCH,
    ),
    Case(
        "a stuck DataLoader worker behind pinned memory",
        "lock-deadlock",
        """
        class Items(torch.utils.data.Dataset):
            __len__ = lambda self: 100
            def __getitem__(self, index):
                if index == 5:
                    with (lock := Lock()):
                        ready(); lock.acquire()  # culprit
                return torch.ones(4)
        for batch in torch.utils.data.DataLoader(Items(), num_workers=2, pin_memory=True):
            batch.cuda(non_blocking=True).sum().item()
        """,
        prelude=_TORCH,
    ),
    Case(
        "JAX: steps",
        None,
        """
        step = jax.jit(lambda a: jnp.tanh(a @ a)); step(a); ready()
        for number in range(10**9):
            a = step(a).block_until_ready()
        """,
        prelude=_JAX,
    ),
    Case(
        "JAX: a callback that waits for ever",
        NO_CAUSE,
        """
        def log(value):
            ready(); Event().wait()  # culprit
        jax.jit(lambda a: jax.debug.callback(log, a.sum()) or a + 1)(a).block_until_ready()
        """,
        prelude=_JAX,
    ),
]
