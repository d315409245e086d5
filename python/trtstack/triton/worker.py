"""The process that runs an engine for Triton. Its standard input is the link."""

import faulthandler
import json
import os
import queue
import socket
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

from trtstack.executor import Request
from trtstack.executor.pooler import PooledText
from trtstack.llm import LLM, RequestError, Update
from trtstack.triton.calls import Calls
from trtstack.triton.link import PROTOCOL, Link, frame_of
from trtstack.triton.metrics import PERIOD, packed_readings
from trtstack.triton.settings import Settings

_MOST_SILENCE = 20  # seconds, after which Triton kills this process
_EXIT_TIME = 30  # seconds


def main() -> None:
    link = Link(socket.socket(fileno=os.dup(0)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    watch = _Watch(link)
    protocol, *arguments = sys.argv[1:]
    try:
        if protocol != PROTOCOL:
            raise ValueError(
                "another version of trtstack wrote this repository: "
                "run `trtstack triton` again, and restart Triton"
            )
        _name, folder, parameters = arguments  # the name is for `ps`
        settings = Settings.read(json.loads(parameters))
        llm = LLM(Path(folder, settings.engine_dir), **settings.runtime.llm_keywords())
        calls = Calls(llm, settings)
        watch.begin(llm, calls, settings.hang_timeout)
    except (ValueError, TypeError, LookupError, OSError, RuntimeError, MemoryError) as error:
        watch.fail(str(error) or repr(error))
    calls.serve(link)
    faulthandler.dump_traceback_later(_EXIT_TIME, exit=True)  # Triton may not be there to kill it
    watch.end()
    calls.close()
    llm.close()


class _Watch:
    """Tells Triton that the process is alive, and ends it if the executor no longer works."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._silence = b"%d" % _MOST_SILENCE
        self._pulse = frame_of(b"alive", self._silence)
        self._num_steps = 0  # of a pooler
        self._ended = threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def begin(self, llm: LLM, calls: Calls, timeout: int) -> None:
        self._silence = b"%d" % min(timeout, _MOST_SILENCE)
        self._try_a_step(llm, timeout)
        while not self._read_stats(llm):  # so that every gauge exists from the start
            time.sleep(0.001)
        self._link.send_frame(self._pulse)
        self._link.send(b"ready", b"%d" % calls.capacity)
        self._watcher = threading.Thread(target=self._watch, args=[llm, calls, timeout])
        self._watcher.start()

    def end(self) -> None:
        self._ended.set()
        self._watcher.join()

    def fail(self, reason: str) -> NoReturn:
        self._link.send(b"failed", reason.encode(errors="replace"))
        self._link.close()
        os._exit(1)  # an orderly exit would wait for the executor

    def _beat(self) -> None:
        while not self._ended.wait(PERIOD):
            self._link.send_frame(self._pulse)

    def _watch(self, llm: LLM, calls: Calls, timeout: int) -> None:
        stalled = 0.0
        while not self._ended.wait(PERIOD):
            is_stalled = not self._read_stats(llm) and calls.await_the_executor()
            stalled = stalled + PERIOD if is_stalled else 0
            if stalled > timeout:
                self.fail(f"no step has ended for {timeout} s, which is its hang_timeout")
            if llm.failure():  # perhaps only for the requests of that step
                self._try_a_step(llm, timeout)

    def _read_stats(self, llm: LLM) -> bool:
        if llm.pooling is not None:
            before, self._num_steps = self._num_steps, llm.pooling.pooler.num_steps()
            self._pulse = frame_of(b"alive", self._silence)
            return self._num_steps > before
        if steps := llm.get_stats():
            self._pulse = frame_of(b"alive", self._silence, *packed_readings(steps[-1]))
        return bool(steps)

    def _try_a_step(self, llm: LLM, timeout: int) -> None:
        events: queue.SimpleQueue[Update | RequestError] = queue.SimpleQueue()
        try:
            if llm.pooling is not None:
                llm.pooling.submit([PooledText([0])]).result(timeout)
                return
            llm.submit(Request([0], 1, priority=1), events.put)
            if isinstance(events.get(timeout=timeout), RequestError) and (failure := llm.failure()):
                self.fail(failure)
        except (queue.Empty, TimeoutError):
            self.fail(f"a step of one token took over {timeout} s, which is its hang_timeout")
        except (ValueError, RuntimeError) as error:
            self.fail(llm.failure() or str(error))
