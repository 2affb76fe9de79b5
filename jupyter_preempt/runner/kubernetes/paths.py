"""Where a Kubernetes pod finds things."""

GIVEN = "/preempt/given"  # The ConfigMap.
RUNTIME = f"{GIVEN}/runtime.zip"  # The runner of the release that made the launch.
SECRETS = "/preempt/secrets/secrets.json"
OWN = "/preempt/own"  # The pod's own disk: its home, and what only it needs to know.
VOLUME = "/volume"  # The claim, or else more of the pod's own disk.
ROOT = f"{VOLUME}/jupyter-preempt"

POD_NAME = "JUPYTER_PREEMPT_POD_NAME"  # An environment variable.
