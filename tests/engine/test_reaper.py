"""The reaper ends its own descendants, and no other process."""

import subprocess
import sys

import pytest

from jaxcomm.engine import reaper
from tests.command import LIMIT

# The outer namespace has a /proc, in which process 2 is the parent of 3 to 8. The inner one keeps
# that /proc. There the reaper is process 2, and those ids go to bystanders.
OUTER = """
sh -c 'for n in 3 4 5 6 7 8; do sleep 999 & done; : >"$1/made"; wait' sh "$2" &
until [ -e "$2/made" ]; do :; done
unshare --pid --fork "$1" -c "$3" "$2" "$4"
"""
INNER = """
import os, subprocess, sys
command = ["/bin/sh", "-c", "read _ <gate; setsid sleep 999 & echo $! >orphan"]
os.chdir(sys.argv[1])
os.mkfifo("gate")
reaper = subprocess.Popen([sys.executable, "-I", "-S", sys.argv[2], *command], stdin=-1)
bystanders = [subprocess.Popen(["sleep", "999"]) for _ in range(10)]
with open("gate", "w") as gate:
    gate.write("go\\n")
reaper.wait(20)
try:
    os.kill(int(open("orphan").read()), 0)
except ProcessLookupError:
    print(reaper.pid, [each.poll() for each in bystanders].count(None))
"""


def test_it_kills_orphans_and_spares_bystanders_where_proc_is_another_namespaces(tmp_path):
    unshare = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if subprocess.run([*unshare, "true"], timeout=LIMIT).returncode:
        pytest.skip("needs user namespaces")
    command = [*unshare, "sh", "-c", OUTER, "sh", sys.executable, tmp_path, INNER, reaper.__file__]
    done = subprocess.run(command, capture_output=True, text=True, timeout=LIMIT)
    assert done.stdout == "2 10\n", done.stderr
