import gc
import threading
import weakref

from skyrl_gym.isolation.watchdog import Watchdog


class Large:
    pass


def test_looking_at_a_thread_does_not_keep_its_locals_until_a_garbage_collection():
    watchdog, started, looked, held = Watchdog(), threading.Event(), threading.Event(), weakref.WeakSet()

    def work():
        large = Large()
        held.add(large)
        started.set()
        looked.wait()

    (thread := threading.Thread(target=work)).start()
    started.wait()
    gc.disable()
    try:
        watchdog._time_blockers(0.0)
        watchdog.slow_places(0.0)
        assert len(held) == 1
    finally:
        looked.set()
        thread.join()
        left = len(held)
        gc.enable()
    assert left == 0
