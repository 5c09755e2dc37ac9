"""A thread that watches the calls into a user's code, and deals with those that an event loop's timer cannot.

Those are a call that blocks the loop, one that spins on after its deadline, and one that never releases the GIL.
"""

import ctypes
import faulthandler
import logging
import math
import os
import signal
import sys
import threading
import time
from dataclasses import dataclass
from types import FrameType

from skyrl_gym.isolation import stacks
from skyrl_gym.isolation.call import Call, Stopped, call_in

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.1
_SPIN_SECONDS = 0.05  # of CPU time, which a call that was given up on may use to wind up
_WAKE = signal.SIGURG  # ignored by default, and next to nothing else uses it


@dataclass
class _Blocker:
    call: Call
    seconds: float = 0.0
    reported: bool = False


@dataclass
class _Abandoned:
    cpu_seconds: float
    waited: float = 0.0


class Watchdog:
    def __init__(self) -> None:
        self.supervised = False  # if so, another process deals with freezes
        self._start_afresh()
        os.register_at_fork(before=self._disarm, after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._lock, self._running = threading.RLock(), False  # the garbage collector may end a call anywhere
        self._calls: set[Call] = set()
        self._abandoned: dict[Call, _Abandoned] = {}
        self._blockers: dict[int, _Blocker | None] = {}  # by the thread of each event loop
        self._armed = math.inf

    def watch(self, call: Call) -> None:
        with self._lock:
            self._calls.add(call)
            if call.loop_thread not in self._blockers:
                self._blockers[call.loop_thread] = None
                self._start()
            if call.seconds < self._armed:
                self._arm(call.seconds)

    def release(self, call: Call) -> None:
        with self._lock:
            self._calls.discard(call)
            if call.thread is not None:
                self._abandoned[call] = _Abandoned(call.cpu_seconds())

    def holds_a_stuck_thread(self) -> bool:
        """Whether a call that was given up on has since blocked for as long as its whole deadline."""
        with self._lock:
            return any(left.waited > call.seconds for call, left in list(self._abandoned.items()))

    def slow_places(self, now: float) -> set[str]:
        """Where the calls are that have used up half of their time, by the event loop's clock."""
        with self._lock:
            frames = _frames_of_others()
            return {call.place(frames) for call in list(self._calls) if call.is_past_halfway(now)}

    def _start(self) -> None:
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and not self.supervised and signal.getsignal(_WAKE) == signal.SIG_DFL:
            signal.signal(_WAKE, self._stop_blocker)
        if not self._running:
            self._running = True
            threading.Thread(target=self._run, name="skyrl-gym watchdog", daemon=True).start()

    def _run(self) -> None:
        while True:
            before = time.monotonic()
            time.sleep(TICK_SECONDS)
            elapsed = time.monotonic() - before
            with self._lock:
                if not self._calls:
                    self._disarm()
                else:
                    self._arm(min((call.seconds for call in list(self._calls)), default=math.inf))
                self._stop_spinners(elapsed)
                overdue = self._time_blockers(elapsed)
            for thread, blocker in overdue:
                self._unblock(thread, blocker)

    def _time_blockers(self, elapsed: float) -> list[tuple[int, _Blocker]]:
        """Gives calls back the time in which another kept them from running. Returns those that did so for too long."""
        frames, calls, overdue = _frames_of_others(), list(self._calls), []
        if elapsed > 5 * TICK_SECONDS:  # something held the GIL, or the process was suspended
            for call in calls:
                if call.credit < 3 * call.seconds:  # enough spinning threads would make every tick late
                    call.credit += elapsed
        for thread, blocker in list(self._blockers.items()):
            running = call_in(frames.get(thread))
            if blocker is None or blocker.call is not running:
                self._blockers[thread] = None if running is None else _Blocker(running)
                continue
            blocker.seconds += elapsed
            for call in calls:
                if call.loop_thread == thread and call is not running:
                    call.credit += elapsed
            if blocker.seconds >= blocker.call.seconds and not self.supervised:
                overdue.append((thread, blocker))
        return overdue

    def _unblock(self, thread: int, blocker: _Blocker) -> None:
        if not blocker.reported:
            blocker.reported, place = True, stacks.of_thread(sys._current_frames().get(thread))
            logger.warning("%s, and blocks the event loop in %s", blocker.call.complaint, place)
        if thread == threading.main_thread().ident and signal.getsignal(_WAKE) == self._stop_blocker:
            signal.pthread_kill(thread, _WAKE)  # which also ends a sleep, or a wait for a lock or a socket
        else:
            _raise_in(thread, blocker.call)

    def _stop_blocker(self, number: int, frame: FrameType | None) -> None:
        blocker = self._blockers.get(threading.get_ident())
        if blocker is not None and blocker.reported and call_in(frame) is blocker.call:
            raise Stopped

    def _stop_spinners(self, elapsed: float) -> None:
        """Stops the calls that were given up on and still compute. One that only waits may yet wake and clean up."""
        for call, left in list(self._abandoned.items()):
            left.waited += elapsed
            if (thread := call.thread) is None:
                del self._abandoned[call]
            elif call.cpu_seconds() - left.cpu_seconds > _SPIN_SECONDS:
                _raise_in(thread, call)

    def _arm(self, seconds: float) -> None:
        """Has every thread's stack printed unless this is called again in time. That timer needs no GIL."""
        if not self.supervised and seconds < threading.TIMEOUT_MAX / 2:
            faulthandler.dump_traceback_later(seconds + 1, file=2)
            self._armed = seconds

    def _disarm(self) -> None:
        if self._armed < math.inf:
            faulthandler.cancel_dump_traceback_later()
            self._armed = math.inf


def _frames_of_others() -> dict[int, FrameType]:
    """With the caller's own frame among them, a cycle would keep every thread's locals, such as a learner's tensors."""
    return {thread: frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()}


def _raise_in(thread: int, call: Call) -> None:
    """Raises `Stopped` in a thread that is still in this call, once it runs Python code again."""
    if call_in(sys._current_frames().get(thread)) is call:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Stopped))


WATCHDOG = Watchdog()
