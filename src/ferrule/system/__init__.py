"""What the operating system provides: threads, forks, cores, memory and the disk."""

import os
import time

VERSION = "0.1.0"  # the build reads it from here
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
IMPORTED_AT = time.time_ns()
