"""Makes Triton's interpreter several times faster on kernels that call many small functions."""

import importlib.util
import os


def patch_once_per_launch():
    """The interpreter rebinds all of `triton.language` at every nested call. Once for each module is enough."""
    if not os.environ.get("TRITON_INTERPRET") or importlib.util.find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    patched, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_if_new(fn):
        if fn.__module__ not in patched:
            patched.add(fn.__module__)
            return patch(fn)

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_if_new, launch_afresh
