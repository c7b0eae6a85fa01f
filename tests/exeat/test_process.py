import subprocess
import sys

from tests.support.programs import ROOT


def test_garbage_is_collected_as_usual_once_the_start_is_over():
    script = """
import gc, weakref
from exeat import process
process.prepare()
class Loop:
    def __init__(self): self.me = self
first = weakref.ref(Loop())
for _ in range(process.FIRST_COLLECTION): Loop()
print(first() is None, gc.get_threshold()[0] == process.LATER_COLLECTIONS)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True True\n", "")


def test_the_exit_runs_handlers_and_keeps_output_but_frees_nothing():
    script = """
import atexit, os, sys
from exeat import process
process.prepare()
class Fragile:
    def __del__(self, crash=os.abort): crash()
kept = Fragile()
atexit.register(print, "handled", end="")
sys.exit(process.ending(3))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "handled")
