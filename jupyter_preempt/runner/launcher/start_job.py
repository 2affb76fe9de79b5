"""python -c THIS RUNTIME [COMMAND ...]: becomes the process that runs the user's code."""

import os
import sys

if __name__ == "__main__":
    sys.path[0] = sys.argv.pop(1)
    # A script whose interpreter is too old for the runner is run as it is.
    if sys.version_info[:2] < (3, 9) and sys.argv[1:]:
        os.execv(sys.executable, sys.argv[1:])
    from jupyter_preempt.runner.job_process.main import main

    main()
