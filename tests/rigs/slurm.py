"""A real Slurm cluster of two nodes, with partitions that preempt as real sites' do."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from rigs import confine, parts
from rigs.ports import free_port
from rigs.waiting import until

NODES = ("node1", "node2")
_CONF = """\
ClusterName=test
SlurmctldHost=login(127.0.0.1)
SlurmctldPort={ports[0]}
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
GresTypes=gpu
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,bf_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=SUSPEND,GANG
ReturnToService=2
KillWait=3
NodeName=node1 NodeHostname=login NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=8000 Features=old
NodeName=node2 NodeHostname=login NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=8000 Features=new Gres=gpu:a100:2
PartitionName=normal Nodes=ALL Default=YES PriorityTier=10 PreemptMode=OFF
PartitionName=scavenger Nodes=ALL PreemptMode=REQUEUE GraceTime=10
PartitionName=testpreempt Nodes=ALL PreemptMode=CANCEL Hidden=YES MaxTime=8:00:00
PartitionName=pausing Nodes=ALL PreemptMode=SUSPEND
PartitionName=short Nodes=ALL PriorityTier=10 PreemptMode=OFF MaxTime=1
"""
# What a site has, and only a guest can have here.
_IN_THE_GUEST = {
    "SlurmdUser": "root",
    "ProctrackType": "proctrack/cgroup",
    "TaskPlugin": "task/cgroup",
}
_CGROUP_CONF = """\
CgroupPlugin=cgroup/v2
IgnoreSystemd=yes
EnableControllers=yes
ConstrainRAMSpace=yes
SignalChildrenProcesses={to_all}
"""


class Cluster:
    """`settings` replace the values of keys in the config, or are added to it.

    With no control groups, a job's signals reach all of its processes. With them, that takes
    `signals_all`.
    """

    def __init__(self, root, signals_all=False, **settings):
        self._has_cgroups = confine.is_in_the_guest()
        self._signals_all = signals_all
        self._settings = {**(_IN_THE_GUEST if self._has_cgroups else {}), **settings}
        if reason := confine.why_not_confined():
            parts.missing(f"Slurm is not started, because {reason}")
        if self._has_cgroups:  # Sockets do not work across NFS.
            root = Path(tempfile.mkdtemp(dir="/tmp"))
            root.chmod(0o755)
        self.root = root
        self.conf = root / "slurm.conf"
        self._daemons = {}

    def __enter__(self):
        root = self.root
        text = _CONF.format(root=root, user=confine.USER, ports=[free_port() for _ in range(3)])
        lines = [line for line in text.splitlines() if line.split("=")[0] not in self._settings]
        self.conf.write_text(
            "\n".join([*(f"{k}={v}" for k, v in self._settings.items()), *lines, ""])
        )
        if self._has_cgroups:
            to_all = "yes" if self._signals_all else "no"
            (root / "cgroup.conf").write_text(_CGROUP_CONF.format(to_all=to_all))
        # Slurm counts and hands out GPUs that are no more than device files.
        for number, device in enumerate(("null", "zero")):
            (root / f"gpu{number}").symlink_to(f"/dev/{device}")
        (root / "gres.conf").write_text(f"NodeName=node2 Name=gpu Type=a100 File={root}/gpu[0-1]\n")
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
        self._before_controller()
        self.start("slurmctld")
        for node in NODES:
            (root / f"spool-{node}").mkdir()
            self.start(node)
        self.clear()
        return self

    def _before_controller(self):
        pass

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
        words = ["slurmd", "-N", name] if name in NODES else [name]
        if name in NODES and self._has_cgroups:
            words = ["setpriv", "--reuid=0", "--regid=0", "--clear-groups", "--inh-caps=-all"]
            words += ["/usr/local/sbin/start-node", name, "slurmd", "-N", name]
        self._start(name, *words, "-D")

    def stop(self, name):
        daemon = self._daemons.pop(name)
        daemon.terminate()
        daemon.wait()

    def pull_the_plug(self, node):
        """Kill the node's daemon and all that it has started, with no word to the controller."""
        daemon = self._daemons.pop(node)
        doomed = [psutil.Process(daemon.pid)]
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                env = process.environ()
                if (env.get("SLURMD_NODENAME"), env.get("SLURM_CONF")) == (node, str(self.conf)):
                    doomed += [process, *(p for p in process.parents() if p.name() == "slurmstepd")]
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in doomed:
                with contextlib.suppress(psutil.NoSuchProcess):
                    action(process)
        daemon.wait()

    def logs(self):
        return "\n".join(f"{p.name}:\n{p.read_text()[-2000:]}" for p in self.root.glob("*.log"))

    def run(self, *words, check=True):
        done = subprocess.run(words, env=self._env, cwd=self.root, capture_output=True, text=True)
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def queue(self, form="%A"):
        return self.run("squeue", "--all", "--noheader", f"--format={form}").splitlines()

    def in_state(self, state):
        return [row.split()[0] for row in self.queue("%A %T") if row.split()[1] == state]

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
            # Slurm drains a node when a kill races with the launch of a step.
            if "drain" in states:
                self.run("scontrol", "update", "NodeName=node[1-2]", "State=RESUME", check=False)
            return states == ["idle"] * len(NODES)

        until(idle, what=self.logs)


class ClusterWithAccounting(Cluster):
    """With slurmdbd on MariaDB. Jobs need an account, and preemption goes by QOS."""

    def __init__(self, root):
        self._ports = free_port(), free_port()
        super().__init__(
            root,
            AccountingStorageType="accounting_storage/slurmdbd",
            AccountingStorageHost="127.0.0.1",
            AccountingStoragePort=self._ports[0],
            AccountingStorageEnforce="associations,limits,qos",
            PreemptType="preempt/qos",
            PreemptMode="REQUEUE",
        )
        self._settings["AccountingStoragePass"] = self.root / "munge.socket"

    def _before_controller(self):
        root, (own, database) = self.root, self._ports
        self.conf.write_text(self.conf.read_text().replace("PreemptMode=SUSPEND", ""))
        files = ["--no-defaults", f"--datadir={root}/data", "--innodb-log-file-size=8M"]
        self.run(parts.program("mariadb-install-db"), *files)
        address = ["--bind-address=127.0.0.1", f"--port={database}", f"--socket={root}/sql"]
        self._start("mariadbd", "mariadbd", *files, *address, "--skip-grant-tables")
        until((root / "sql").exists, what=self.logs)
        settings = {
            "AuthInfo": f"socket={root}/munge.socket",
            "DbdHost": "login",
            "DbdPort": own,
            "SlurmUser": confine.USER,
            "PidFile": root / "slurmdbd.pid",
            "StorageType": "accounting_storage/mysql",
            "StorageHost": "127.0.0.1",
            "StoragePort": database,
        }
        (root / "slurmdbd.conf").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
        (root / "slurmdbd.conf").chmod(0o600)
        self.start("slurmdbd")
        until(lambda: self.run("sacctmgr", "-n", "show", "qos", check=False), what=self.logs)
        for line in (
            "add cluster test",
            "add qos spot MaxWall=04:00:00 MaxTRESPerUser=cpu=1 MaxSubmitJobsPerUser=8",
            "modify qos normal set Preempt=spot",
            "add account lab",
            f"add user {confine.USER} account=lab qos=normal,spot defaultqos=normal",
        ):
            self.run("sacctmgr", "--immediate", *line.split())


if __name__ == "__main__":  # For a test that is root: a cluster that lasts until the input ends.
    with Cluster(Path(sys.argv[1])) as cluster:
        print(cluster.conf, flush=True)
        sys.stdin.read()
        cluster.clear()
