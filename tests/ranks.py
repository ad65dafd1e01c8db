"""Run a function of a test file on real gloo ranks. A hang is a failure."""

import datetime
import functools
import inspect
import multiprocessing.connection
import os
import runpy
import tempfile
import traceback

import torch
import torch.distributed as dist

import guarded

TIMEOUT = 240  # seconds, for a whole function on a busy machine


class Ranks:
    """Processes that live on from one test to the next, unless one fails."""

    def __init__(self, size):
        self.size, self.pipes, self.processes = size, [], []

    def run(self, function, *args):
        """The result of `function(rank, *args)` on each rank."""
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((inspect.getfile(function), function.__name__, args))
        results, waiting = {}, list(self.pipes)
        try:
            while waiting:
                ready = multiprocessing.connection.wait(waiting, TIMEOUT)
                assert ready, f"ranks {[self.pipes.index(pipe) for pipe in waiting]} hang"
                for pipe in ready:
                    error, results[pipe] = pipe.recv()
                    assert error is None, f"rank {self.pipes.index(pipe)} failed:\n{error}"
                    waiting.remove(pipe)
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.pipes, self.processes = [], []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["guarded", "torch.distributed.fsdp"])
        self.folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, self.folder.name, theirs
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)


def _serve(rank, size, folder, pipe):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if os.uname().sysname == "Darwin" else "lo")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, rank)
    load = functools.cache(runpy.run_path)
    while True:
        path, name, args = pipe.recv()
        torch.compiler.reset()
        guarded.reset()
        torch.manual_seed(0)
        try:
            pipe.send((None, load(path)[name](rank, *args)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
