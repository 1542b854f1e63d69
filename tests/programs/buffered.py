"""Leaves output in Python's buffer at a checkpoint, and is then killed."""

import os
import signal
import sys

import stanchion

job = stanchion.join()
# The launcher's environment may have turned buffering off.
sys.stdout = os.fdopen(1, "w", buffering=4096, closefd=False)
print("print")
sys.stderr.close()
job.checkpoint(1)
os.kill(os.getpid(), signal.SIGKILL)
