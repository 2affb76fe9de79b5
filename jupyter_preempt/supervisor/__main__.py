"""Runs the supervisor of the store whose root is given as the argument."""

import logging
import sys
from pathlib import Path

from ..store.jobs import Store
from .daemon import supervise

logging.basicConfig(format="%(asctime)s %(process)d %(message)s")
supervise(Store(Path(sys.argv[1])))
