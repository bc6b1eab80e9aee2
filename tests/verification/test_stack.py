import subprocess
import sys

from tests.command import LIMIT, environment

# JAX has a callback at each collection, in which another thread can take its turn.
READ_WHILE_IT_RUNS = """
import gc, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from jaxcomm.verification.programs.live.link import main_thread_stack

def small(n): return n and small(n - 1)
def large(n, a=small, b=small, c=small, d=small, e=small): return n and large(n - 1)
def give_way(*_):
    if threading.current_thread() is not threading.main_thread():
        time.sleep(0)

gc.set_threshold(1)
gc.callbacks.append(give_way)
sys.setswitchinterval(1e-5)
reading = ThreadPoolExecutor().submit(lambda: {main_thread_stack() for _ in range(30_000)})
while not reading.done():
    small(3), large(5)
assert gc.isenabled()
print(*{frame.split()[-1] for stack in reading.result() for frame in stack})
"""


def test_the_stack_of_a_running_script_is_read_while_garbage_is_collected():
    command = [sys.executable, "-c", READ_WHILE_IT_RUNS]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=LIMIT)
    assert done.returncode == 0, done.stderr
    assert {"small", "large"} <= set(done.stdout.split())
