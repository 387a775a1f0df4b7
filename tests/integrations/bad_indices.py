"""A CPU raises on an index that is out of range, and the probe may catch that. On a GPU it would end the process."""

import contextlib
import re
import sys

_TOOL = 4
_MESSAGE = re.compile(r"index.*out of (range in self|range for tensor|bounds for dim)|indexing axis|out of DATA")


@contextlib.contextmanager
def no_bad_index():
    """Also fails on one that is caught."""
    monitoring, seen = sys.monitoring, []

    def note(code, _, error):
        if isinstance(error, IndexError | RuntimeError) and _MESSAGE.search(str(error)):
            seen.append(f"{code.co_qualname}: {error}")

    monitoring.use_tool_id(_TOOL, __name__)
    monitoring.register_callback(_TOOL, monitoring.events.RAISE, note)
    monitoring.set_events(_TOOL, monitoring.events.RAISE)
    try:
        yield
    finally:
        monitoring.set_events(_TOOL, 0)
        monitoring.free_tool_id(_TOOL)
    assert not seen, seen[0]
