"""The cell that `preempt doctor` submits. It is read as text, and never imported."""

import os
import time

print("The trial job runs.")
steps = 0
while os.environ["JUPYTER_PREEMPT_ATTEMPT"] == "1":
    time.sleep(0.05)
    steps += 1
with open("steps.txt", "w") as file:
    file.write(str(steps))
