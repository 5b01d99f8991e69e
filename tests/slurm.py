"""A SLURM of our own, on loopback: one controller and two nodes."""

import getpass
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support import free_port, until

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])

CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool_%n
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/%n.pid
SlurmctldLogFile={home}/slurmctld.log
SlurmdLogFile={home}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
NodeName=one NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[1]} CPUs=1
NodeName=two NodeHostname=localhost NodeAddr=127.0.0.1 Port={ports[2]} CPUs=1
PartitionName=main Nodes=one,two Default=YES
"""


class Slurm:
    def __init__(self, home):
        # None of the settings of a cluster that the tests may be running on.
        prefixes = ("SLURM", "SBATCH_", "SQUEUE_", "SCANCEL_", "SRUN_")
        self.env = {key: None for key in os.environ if key.startswith(prefixes)}
        self.env |= {"SLURM_CONF": str(home / "slurm.conf"), "PATH": PATH}
        self.environ = {k: v for k, v in (os.environ | self.env).items() if v is not None}

    def __call__(self, *command):
        done = subprocess.run(command, env=self.environ, capture_output=True, text=True)
        return done.stdout.split()

    def jobs(self, states="all"):
        return self("squeue", "--array", "--noheader", "--format=%i", f"--states={states}")

    def restart(self, job):
        """A requeued job, which SLURM would hold back for two minutes."""
        # Within a second of the requeue, its node refuses it: "Job credential revoked".
        time.sleep(2)
        self("scontrol", "update", f"JobId={job}", "StartTime=now")

    def clear(self):
        self("scancel", "--me")
        until(lambda: not self("squeue", "--noheader"))


@contextmanager
def running():
    # A socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as name, ExitStack() as stack:
        home, ports = Path(name), [free_port() for _ in range(3)]
        slurm = Slurm(home)
        (home / "slurm.conf").write_text(
            CONFIG.format(home=home, ports=ports, user=getpass.getuser())
        )
        (home / "munge.key").touch(0o600)
        (home / "munge.key").write_bytes(os.urandom(128))

        def start(*command):
            quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            daemon = stack.enter_context(subprocess.Popen(command, env=slurm.environ, **quiet))
            stack.callback(daemon.terminate)

        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
        start("munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files)
        until((home / "munge.socket").exists)
        start("slurmctld", "-D")
        for node in ("one", "two"):
            start("slurmd", "-D", "-N", node)
        until(lambda: slurm("sinfo", "--noheader", "--Node", "--format=%t") == ["idle", "idle"], 60)
        stack.callback(slurm.clear)
        yield slurm
