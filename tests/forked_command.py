"""The command in a process of its own, forked from one that has imported torch already.

`support.start` takes seconds for those imports. This is for tests that need a process to signal
or kill, but no fresh interpreter.
"""

import atexit
import multiprocessing
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

from support import finish, free_port, inherited_environment

_CONTEXT = multiprocessing.get_context("forkserver")
_PRELOADED = [
    "pytest",
    "runner.sweep.driver",
    "runner.cli",
    "torch._dynamo",
    "runner.training.distributed.fsdp",
    "scipy.stats",
    "matplotlib.figure",
]


class Forked:
    """The part of `subprocess.Popen` that tests use. It leads a process group of its own."""

    def __init__(self, *words, env=(), before=None):
        """`before` is called in the new process, and must be a module's own function."""
        environment = inherited_environment(env)
        ours, theirs = zip(*(_CONTEXT.Pipe(duplex=False) for _ in range(2)), strict=True)
        _CONTEXT.set_forkserver_preload(_PRELOADED)
        arguments = list(map(str, words)), environment, theirs, before
        self._process = _CONTEXT.Process(target=_run, args=arguments)
        self._process.start()
        self.stdout, self.stderr = (os.fdopen(os.dup(pipe.fileno())) for pipe in ours)
        for pipe in (*ours, *theirs):
            pipe.close()
        self.pid, self.kill = self._process.pid, self._process.kill
        self.terminate = self._process.terminate

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def send_signal(self, number):
        os.kill(self.pid, number)

    def wait(self, timeout=300):
        self._process.join(timeout)
        return self.returncode

    def communicate(self, timeout=300):
        readers = ThreadPoolExecutor(2)
        texts = [readers.submit(_drain, stream) for stream in (self.stdout, self.stderr)]
        readers.shutdown(wait=False)
        out, err = (text.result(timeout) for text in texts)
        self.wait(timeout)
        return out, err


def run_forked(*words, folder=None, **options):
    return finish(Forked(*words, **options), folder)


def run_ranks(*words, processes=2, env=(), before=None):
    """As under torchrun, with each rank on a node of its own. Returns rank 0's result.

    Its `nodes` are the results of all. `support.torchrun` is the real one, and takes seconds more.
    """
    place = {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env = {"GLOO_SOCKET_IFNAME": "lo", **place, **dict(env)}
    ranks = [Forked(*words, env=env | {"RANK": str(n)}, before=before) for n in range(processes)]
    results = [finish(rank) for rank in ranks]
    results[0].nodes = results
    return results[0]


def _drain(stream):
    with stream:
        return stream.read()


def _run(words, environment, pipes, before):
    os.setpgid(0, 0)
    atexit._clear()
    os.environ.clear()
    os.environ.update(environment)
    for number, pipe in enumerate(pipes, start=1):
        os.dup2(pipe.fileno(), number)
        pipe.close()
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    sys.argv = ["runner", *words]
    if before:
        before()

    from runner.cli import program

    try:
        program()
    finally:
        # multiprocessing leaves without them, and wandb ends its service in one.
        atexit._run_exitfuncs()
