"""What the extension costs in the kernel."""

from __future__ import annotations

import time
from statistics import median

from bench import report, workspace
from rigs import digits
from rigs.kernel import Kernel

import jupyter_preempt as preempt


def timed(kernel: Kernel, *cells: str) -> float:
    began = time.perf_counter()
    kernel.run(*cells)
    return time.perf_counter() - began


def loading() -> None:
    ours, peer = [], []
    for _ in range(5):
        kernel = Kernel(".", load=False)
        kernel.run("pass")
        ours.append(timed(kernel, "import jupyter_preempt\n%load_ext jupyter_preempt"))
        peer.append(timed(kernel, "import submitit"))
        kernel.shut_down()
    figures = f"{median(ours):.3f} s", f"import submitit {median(peer):.3f} s"
    report("import and %load_ext", *figures, "0.15 s", median(ours) <= 0.15)


def submitting() -> None:
    kernel = Kernel(".", load=False)
    kernel.run("%load_ext jupyter_preempt", *digits.CELLS)
    kernel.run("import submitit\nexecutor = submitit.LocalExecutor('submitit')")
    kernel.run("def peer(): return len(loader), model, opt, scheduler")
    ours, peer = [], []
    for number in range(6):
        ours.append(timed(kernel, f"%%preempt_submit --name run{number}\n{digits.TRAINING}"))
        preempt.jobs()[0].cancel()
        peer.append(timed(kernel, "other = executor.submit(peer)"))
        kernel.run("other.wait()")
    kernel.shut_down()
    warm = median(ours[1:])
    figures = f"{warm:.3f} s ({ours[0]:.2f} s the first time)", f"submitit {median(peer):.3f} s"
    report("the magic returns", *figures, "0.3 s", warm <= 0.3)


def other_cells() -> None:
    """Run times vary by more than 1 %, so the cost is taken from cells that do next to nothing."""
    kernels = Kernel(".", load=False), Kernel(".", load=False)
    kernels[1].run("%load_ext jupyter_preempt")
    cells = [*digits.CELLS, digits.TRAINING]
    plain, loaded = (timed(kernel, *cells) for kernel in kernels)
    ten_lines = "\n".join(f"a{n} = len(losses)" for n in range(10))
    rounds = [[timed(kernel, ten_lines) for kernel in kernels] for _ in range(200)]
    cost = median(with_it - without for without, with_it in rounds)
    for kernel in kernels:
        kernel.shut_down()
    share = cost * len(cells) / plain
    ours = f"{cost * 1000:.2f} ms a cell of ten statements, {share:.3%} ({loaded:.1f} s in all)"
    report("cost to other cells", ours, f"{plain:.1f} s without it", "1 %", share < 0.01)


DEEP_LORA = """
import peft, torch, transformers
device = "cuda" if torch.cuda.is_available() else "cpu"
sizes = {"vocab_size": 99, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
config = transformers.LlamaConfig(num_hidden_layers=32, **sizes)
lora = peft.LoraConfig(target_modules="all-linear")
model = peft.get_peft_model(transformers.LlamaForCausalLM(config), lora).to(device)
opt = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
x = torch.ones(1, 4, dtype=torch.long, device=device)
def step():
    opt.zero_grad(); model(x, labels=x).loss.backward(); opt.step()
"""


def training_cells() -> None:
    """The cost follows the number of modules, so this model has those of a 7B one, but narrow."""
    times = []
    for first in ("pass", "%load_ext jupyter_preempt"):
        kernel = Kernel(".", load=False)
        kernel.run(first, DEEP_LORA)
        times.append(median(timed(kernel, "step()") for _ in range(5)))
        kernel.shut_down()
    plain, loaded = times
    figures = f"{loaded - plain:.2f} s for its snapshot", f"{plain:.2f} s for one step without it"
    report("cost to a cell that trains", *figures, "3 s", loaded - plain < 3)


if __name__ == "__main__":
    with workspace():
        loading()
        submitting()
        other_cells()
        training_cells()
