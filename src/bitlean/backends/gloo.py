"""Ending a process that has used gloo."""

import atexit
import time
from functools import cache


@cache
def pause_at_exit() -> None:
    """gloo's threads take the GIL to drop a collective's tensors, just after it has returned.

    If Python is by then shutting down, the process aborts. They outlive destroy_process_group while
    anything refers to the group, and torch has no call that waits for them.
    """
    atexit.register(time.sleep, 0.2)
