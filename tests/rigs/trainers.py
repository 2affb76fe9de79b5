"""Someone else's trainer, with checkpoints of its own."""

import random
from pathlib import Path

# It writes in place and slowly, keeps only its last save, and waits at the step that HOLD names.
TRAINER = """
import json, os, pathlib, random, sys, time

def save(path, state):
    data = json.dumps(state).encode()
    header = json.dumps({"state": {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}}).encode()
    for part in (len(header).to_bytes(8, "little") + header, data[:10], data[10:]):
        with open(path, "ab") as file:
            file.write(part)
        time.sleep(0.1)

def held():
    try:
        return hold.read_text() == str(step)
    except FileNotFoundError:
        return False

step, weight = 0, 0.0
if sys.argv[1:]:
    raw = open(sys.argv[2], "rb").read()
    step, weight = json.loads(raw[8 + int.from_bytes(raw[:8], "little") :])
print("starting at", step)
out, hold = pathlib.Path("out"), pathlib.Path(os.environ["HOLD"])
out.mkdir(exist_ok=True)
while step < 1500:
    step += 1
    weight = weight * 0.99 + random.Random(step).random()
    if step % 250 == 0:
        old = list(out.iterdir())
        save(out / f"model-step{step:05}.safetensors", [step, weight])
        for path in old:
            path.unlink()
    if held():
        print("holding at", step)
        while held():
            time.sleep(0.05)
print("weight", weight)
"""
COMMAND = "bash", "-c", 'python3 trainer.py ${PREEMPT_CHECKPOINT:+--resume "$PREEMPT_CHECKPOINT"}'
WATCH = "out/*.safetensors"


def uninterrupted():
    weight = 0.0
    for step in range(1, 1501):
        weight = weight * 0.99 + random.Random(step).random()
    return f"weight {weight}\n"


def set_up(tmp_path, hold_at):
    """Returns the file whose removal lets the trainer go on, and the options for its job."""
    Path("trainer.py").write_text(TRAINER)
    (hold := tmp_path / "hold").write_text(str(hold_at))
    return hold, {"watch": WATCH, "env": [f"HOLD={hold}"]}
