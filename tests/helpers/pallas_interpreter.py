"""Makes Pallas's interpreter faster. Each of a kernel's loads and stores is a callback into Python."""

import jax
import numpy as np

from grpo_jax.kernels import pallas_obstacle


def keep_operands_on_the_host():
    """JAX puts a callback's every operand on a device, and the interpreter only reads them back."""
    if jax.__version_info__ != (0, 11, 2) or pallas_obstacle("cpu"):  # these are private names; others run as they are
        return
    from jax._src import callback as callbacks
    from jax._src.pallas.mosaic_gpu.interpret import shared_memory

    run, to_int = callbacks.io_callback_impl, shared_memory._to_int

    def on_the_host(*operands, callback, **options):
        function = getattr(callback.callback_func, "func", callback.callback_func)
        if not getattr(function, "__module__", "").endswith("mosaic_gpu.interpret.gpu_callbacks"):
            return run(*operands, callback=callback, **options)
        return [np.asarray(x) for x in callback(*map(np.array, operands))]  # copies, as XLA reuses the buffers

    callbacks.io_callback_impl = on_the_host
    shared_memory._to_int = lambda x: x.item() if isinstance(x, np.ndarray) else to_int(x)
