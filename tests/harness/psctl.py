"""psctl, for tests that look at a job from outside."""

import json
from typing import Any

from harness.processes import Processes


def status(processes: Processes, servers: str, *flags: object, expect: int = 0) -> Any:
    run = processes.run("psctl", "status", "--json", "--ps", servers, *flags, expect=expect)
    return json.loads(run.stdout)
