"""Get events for one function from `sys.monitoring`, which Python has from 3.12 on. All users share one tool id."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType

_TOOLS = (4, 3)  # the ids that Python has not set aside for debuggers and the like

_tool: int | None = None

if sys.version_info >= (3, 12):

    def subscribe(code: CodeType, event: int, callback: Callable[[CodeType, int], object]) -> bool:
        """Call `callback` at each such event in `code`. Returns False if the program's own tools have taken all ids."""
        global _tool
        if _tool is None:
            if (free := next((id_ for id_ in _TOOLS if sys.monitoring.get_tool(id_) is None), None)) is None:
                return False
            sys.monitoring.use_tool_id(free, "unstall")
            _tool = free
        sys.monitoring.register_callback(_tool, event, callback)
        sys.monitoring.set_local_events(_tool, code, event)
        return True

    def unsubscribe(code: CodeType) -> None:
        """End the events for `code`."""
        if _tool is not None:
            sys.monitoring.set_local_events(_tool, code, 0)
