"""The pretend device's memory: the bytes of the tensors that are alive on it."""

import weakref

TOTAL = 85_520_809_984  # an H100's

_sizes = {}
allocated = peak = 0


def count(tensor):
    global allocated, peak
    storage = tensor.untyped_storage()
    if (key := id(storage)) not in _sizes:
        _sizes[key] = storage.nbytes()
        weakref.finalize(storage, _release, key).atexit = False
        allocated += _sizes[key]
        peak = max(peak, allocated)


def reset_peak():
    global peak
    peak = allocated


def _release(key):
    global allocated
    allocated -= _sizes.pop(key)
