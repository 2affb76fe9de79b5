"""python -c THIS FOLDER CWD TERM [COMMAND ...]: runs a command, or a shell, beside a job.

It starts in the job's working directory, with the job's interpreter first on the PATH.
"""

import json
import os
import shlex
import shutil
import sys

if __name__ == "__main__":
    folder, cwd, term, *words = sys.argv[1:]
    places = [f"{folder}/work/{cwd}", folder, os.path.dirname(folder), os.environ.get("HOME", "/")]
    os.chdir(next(filter(os.path.isdir, places), "/"))
    first = os.path.dirname(sys.executable)
    if os.path.exists(f"{folder}/run.json"):
        with open(f"{folder}/run.json") as settings:
            first = json.load(settings).get("bin") or first
    os.environ.update(PATH=f"{first}:{os.environ.get('PATH', os.defpath)}", TERM=term)
    # From this, a forward knows that a server which is started here is the job's.
    os.environ["JUPYTER_PREEMPT_BESIDE"] = folder
    os.environ.pop("JUPYTER_PREEMPT_RUN", None)
    if not words and shutil.which("bash"):
        # pyenv and conda put their own Python first in `.bashrc`, so ours is put there after that.
        reading, writing = os.pipe()
        lines = f"[ ! -r ~/.bashrc ] || . ~/.bashrc\nPATH={shlex.quote(first)}:$PATH\n"
        os.write(writing, os.fsencode(f"{lines}exec {reading}<&-\n"))
        os.close(writing)
        os.set_inheritable(reading, True)
        words = ["bash", "--rcfile", f"/dev/fd/{reading}"]
    words = words or [shutil.which("sh") or sys.executable]
    try:
        os.execvp(words[0], words)
    except OSError as error:
        print(f"{words[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)
