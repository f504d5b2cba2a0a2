"""Takes the place of `plm`: records its call, then ends as the test has planned for this host and attempt.

A plan's entries are an exit status, "kill", "wait" (status 130 on SIGTERM, 0 once released) or "hang".
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

folder = Path(os.environ["FAKE_PLM"])
host = next(os.environ[key] for key in ("PLM_HOST", "SLURM_ARRAY_TASK_ID", "SLURM_PROCID") if key in os.environ)
plans = json.loads((folder / "plan.json").read_text())
attempt = len(list(folder.glob(f"call-{host}-*.json")))
plan = plans[int(host)]
ending = plan[min(attempt, len(plan) - 1)]

signals = []
for number in signal.SIGTERM, signal.SIGINT:
    signal.signal(number, lambda number, _: signals.append(number))
signal.alarm(240)
print(f"host {host} attempt {attempt}", flush=True)
call = {"arguments": sys.argv[1:], "environment": dict(os.environ), "pid": os.getpid()}
(folder / f"new-{host}").write_text(json.dumps(call))
(folder / f"new-{host}").rename(folder / f"call-{host}-{attempt}.json")

if ending != 0:  # let the others record their calls before a launcher stops them
    while len(list(folder.glob(f"call-*-{attempt}.json"))) < len(plans) and "SLURM_ARRAY_TASK_ID" not in os.environ:
        time.sleep(0.02)
if ending == "kill":
    os.kill(os.getpid(), signal.SIGKILL)
while ending == "hang" or (ending == "wait" and not signals and not (folder / "release").exists()):
    if signals:
        (folder / f"heard-{host}").touch()
    time.sleep(0.02)
if signals:
    time.sleep(0.2 + 0.3 * int(host))  # saving
    (folder / f"saved-{host}").write_text(json.dumps(signals))
    sys.exit(130)
sys.exit(0 if ending == "wait" else ending)
