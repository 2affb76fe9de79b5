"""A real Slurm cluster of two nodes, with partitions that preempt as real sites' do."""

import os
import subprocess

from rigs import confine, parts
from rigs.waiting import until

NODES = ("node1", "node2")
_CONF = """\
ClusterName=test
SlurmctldHost=login(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={root}/munge.socket,cred_expire=5
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/%n.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
KillWait=3
NodeName=node1 NodeHostname=login NodeAddr=127.0.0.1 Port=6821 CPUs=2 RealMemory=8000 Features=old
NodeName=node2 NodeHostname=login NodeAddr=127.0.0.1 Port=6822 CPUs=2 RealMemory=8000 Features=new
PartitionName=normal Nodes=ALL Default=YES PriorityTier=10 PreemptMode=OFF
PartitionName=scavenger Nodes=ALL PreemptMode=REQUEUE GraceTime=10
PartitionName=testpreempt Nodes=ALL PreemptMode=CANCEL Hidden=YES MaxTime=8:00:00
"""


class Cluster:
    def __init__(self, root):
        if reason := confine.why_not_confined():
            parts.missing(f"Slurm is not started, because {reason}")
        self.root = root
        self.conf = root / "slurm.conf"
        self._daemons = {}

    def __enter__(self):
        root = self.root
        self.conf.write_text(_CONF.format(root=root, user=confine.USER))
        (root / "key").write_bytes(os.urandom(64))
        (root / "key").chmod(0o600)
        files = {
            "socket": "munge.socket",
            "key-file": "key",
            "pid-file": "pid",
            "seed-file": "seed",
        }
        self._start(
            "munged", "munged", "-F", "--force", *(f"--{k}={root / v}" for k, v in files.items())
        )
        until((root / "munge.socket").exists, what=self.logs)
        (root / "state").mkdir()
        self.start("slurmctld")
        for node in NODES:
            (root / f"spool-{node}").mkdir()
            self.start(node)
        self.clear()
        return self

    def __exit__(self, *error):
        for name in reversed(list(self._daemons)):
            self.stop(name)

    @property
    def _env(self):
        return {**os.environ, "SLURM_CONF": str(self.conf)}

    def _start(self, name, program, *words):
        with open(self.root / f"{name}.log", "ab") as log:
            self._daemons[name] = subprocess.Popen(
                [parts.program(program), *words],
                env=self._env,
                cwd=self.root,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def start(self, name):
        self._start(name, *(["slurmd", "-N", name] if name in NODES else [name]), "-D")

    def stop(self, name):
        daemon = self._daemons.pop(name)
        daemon.terminate()
        daemon.wait()

    def logs(self):
        return "\n".join(f"{p.name}:\n{p.read_text()[-2000:]}" for p in self.root.glob("*.log"))

    def run(self, *words, check=True):
        done = subprocess.run(words, env=self._env, cwd=self.root, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def queue(self, form="%A"):
        return self.run("squeue", "--all", "--noheader", f"--format={form}").splitlines()

    def take_all_nodes(self, seconds):
        """Submit a job of higher priority that needs the whole cluster."""
        whole = ["--partition=normal", "--nodes=2", "--exclusive", "--job-name=urgent"]
        return self.run("sbatch", "--parsable", *whole, f"--wrap=sleep {seconds}")

    def clear(self):
        def idle():
            states = self.run("sinfo", "-hN", "-p", "normal", "-o", "%t", check=False).split()
            if states and self.queue():
                self.run("scancel", f"--user={confine.USER}")
                return False
            return states == ["idle"] * len(NODES)

        until(idle, what=self.logs)
