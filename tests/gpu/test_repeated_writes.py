"""The files that the kernel's statements wrote by the device, in a job that repeats those."""

import pytest
from rigs import gpus, terminal
from rigs.rebuilds import START, assert_as_on_the_gpu, job_after
from rigs.terminal import succeeds

import jupyter_preempt as preempt

pytestmark = pytest.mark.gpu

ROWS = """
model = new()
opt = torch.optim.SGD(model.parameters(), 0.01)
def add(path, rows):
    is_new = not os.path.exists(path)
    with open(path, "a") as file:
        file.writelines(f"{row}\\n" for row in ["header"] * is_new + list(rows))
add("rows.csv", range(batch_size))
add("rows.csv", ["fixed"])
with open("settings.txt", "w") as file:
    file.write(f"on {device.type}\\n")
for step in range(2):
    model(x).sum().backward(); opt.step(); add("settings.txt", [step]); add("rows.csv", ["trained"])
add("rows.csv", [device.type])
import csv, json
config = open("config.json", "w")
json.dump({"batch size": batch_size}, config)
config.close()
table = open("table.csv", "w", newline="")
table.write("header\\n")
writer = csv.writer(table)
writer.writerows([row] for row in range(batch_size))
for step in range(2):
    model(x).sum().backward(); opt.step(); writer.writerow(["trained"])
print(device.type, file=table)
table.close()
"""
READ = '[open(n).read() for n in ("rows.csv", "settings.txt", "config.json", "table.csv")]'


def test_each_statements_part_of_a_file_is_the_workers(new_kernel):
    """The cell runs twice, so that one file is begun anew and the other has all parts twice."""
    assert_as_on_the_gpu(new_kernel(env=gpus.NONE), START, ROWS, ROWS, f"report({READ})")


def test_the_cell_goes_on_writing_through_a_file_that_the_kernel_left_open(new_kernel):
    opened = 'log = open("log.txt", "w")\nprint("batches of", batch_size * 50, file=log)\nlog.write("fixed")'
    cell = 'log.write("in the job"); log.close()\nreport(open("log.txt").read())'
    assert_as_on_the_gpu(new_kernel(env=gpus.NONE), START, opened, cell)


def test_ranks_write_each_part_once(new_kernel):
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, START, ROWS)
    options = gpus.options() + " --ranks 2"
    kernel.submit(f"report({READ})", options)
    job = succeeds(preempt.jobs()[0])
    plain = gpus.plainly(START, ROWS, f"report({READ})")
    for rank in (0, 1):
        assert gpus.reported(terminal.preempt("logs", job.id, "--rank", rank)) == plain


def test_a_spawned_child_leaves_the_jobs_files_alone(new_kernel):
    """The child repeats the statement too, after the job has written newer files."""
    made = """
import multiprocessing, shutil
def set_up():
    shutil.rmtree("out", ignore_errors=True)
    os.makedirs("out", exist_ok=True)
    torch.save("first", "best.pt")
    with open("note.new", "w") as file:
        file.write(device.type)
    os.replace("note.new", "note.txt")
    return open("note.txt").read()
noted = set_up()
def child():
    open("child.txt", "w").write(noted)
"""
    cell = """
torch.save("later", "best.pt"); open("note.txt", "w").write("later"); open("out/kept", "w").close()
process = multiprocessing.get_context("spawn").Process(target=child)
process.start(); process.join()
report(torch.load("best.pt"), open("note.txt").read(), os.listdir("out"), open("child.txt").read())
"""
    kernel = new_kernel(env=gpus.NONE)
    kernel.run(gpus.START, START, made)
    job, _ = job_after(kernel, cell)
    assert gpus.reported(job.logs())[1] == ["later", "later", "kept", "cuda"]
