"""A real single-node Slurm cluster, which listens on loopback only and keeps its state in one directory."""

import getpass
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager

from tests.helpers import find_free_port

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/controller.pid
SlurmdPidFile={directory}/node.pid
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=main Nodes=localhost Default=YES
"""


@contextmanager
def start_single_node_slurm(directory, monkeypatch):
    directory.mkdir()
    host = socket.gethostname().partition(".")[0]
    ports = [find_free_port(), find_free_port()]
    (directory / "slurm.conf").write_text(
        CONFIG.format(host=host, ports=ports, user=getpass.getuser(), directory=directory)
    )
    monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
    with ExitStack() as stack:
        for daemon_argv in (["slurmctld", "-D"], ["slurmd", "-D", "-N", "localhost"]):
            stack.callback(stack.enter_context(subprocess.Popen(daemon_argv)).terminate)
        for _ in range(60):
            if subprocess.run(["sinfo", "-h", "-o", "%T"], capture_output=True, text=True).stdout.strip() == "idle":
                break
            time.sleep(1)
        else:
            raise TimeoutError("the Slurm node was not idle within 60 s")
        yield
