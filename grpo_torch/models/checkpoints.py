"""What the stack says of the checkpoints around the running code, which they will run again in the backward pass."""

import inspect
import traceback
from collections.abc import Iterator
from types import FrameType


def _is_a_checkpoints(frame: FrameType) -> bool:
    module, owner = frame.f_globals.get("__name__", ""), frame.f_code.co_qualname.partition(".")[0]
    return module.endswith((".checkpoint", ".checkpointing")) or "Checkpoint" in owner


def _frames_of_the_pass() -> Iterator[FrameType]:
    """From the innermost."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__") == f"{__package__}.model":
            return
        yield frame


def is_checkpointed() -> bool:
    return any(map(_is_a_checkpoints, _frames_of_the_pass()))


def kept_keyword(name: str) -> object:
    """Its value among the `**kwargs` of a call inside the innermost checkpoint, which will be there again, or None."""
    for frame in _frames_of_the_pass():
        if _is_a_checkpoints(frame):
            break
        code = frame.f_code
        if code.co_flags & inspect.CO_VARKEYWORDS:
            place = code.co_argcount + code.co_kwonlyargcount + bool(code.co_flags & inspect.CO_VARARGS)
            if isinstance(keywords := frame.f_locals.get(code.co_varnames[place]), dict) and name in keywords:
                return keywords[name]
    return None
