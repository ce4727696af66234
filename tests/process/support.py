"""What cannot be tried in pytest's own process is tried in another."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import ferrule
import ferrule.numpy as xp
"""


def command_for(code):
    return [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(code)]


def try_python(code, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    return subprocess.run(
        command_for(code), env=environment, capture_output=True, text=True, timeout=300
    )


def run_python(code, **environment):
    """What it prints. It must end well, and with nothing on stderr."""
    done = try_python(code, **environment)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout
