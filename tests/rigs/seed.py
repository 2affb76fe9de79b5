"""The seed of the fault tests, which `scripts/test-faults` can set."""

import os

SEED = int(os.environ.get("CI_FAULT_SEED", 1))
