"""A system-call filter, for what namespaces and resource limits leave open."""

import functools
import platform
import struct

from skyrl_gym.error import SandboxError

# Numbers on x86_64 and aarch64. These calls make namespaces, hold memory that no process is charged for, or reach
# the user's keyring, the supervisor or large parts of the kernel that no program under test needs.
_REFUSED = {
    "unshare": (272, 97),
    "clone3": (435, 435),  # its flags cannot be inspected; the C library falls back to clone
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "ptrace": (101, 117),
    "bpf": (321, 280),
    "perf_event_open": (298, 241),
    "userfaultfd": (323, 282),
    "io_uring_setup": (425, 425),
}
_CLONE = (56, 220)
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}  # the column above, and AUDIT_ARCH
_CLONE_NEWUSER, _X32_CALLS = 0x10000000, 0x40000000

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16  # offsets in struct seccomp_data
_ALLOW, _ENOSYS = 0x7FFF0000, 0x00050000 | 38


@functools.cache
def system_call_filter() -> bytes:
    """Builds the seccomp filter, as a classic BPF program.

    An instruction is an operation, how many instructions to skip if true and if false, and an operand.
    """
    if platform.machine() not in _MACHINES:
        raise SandboxError(f"it is set up for x86_64 and aarch64, not {platform.machine()}")
    column, architecture = _MACHINES[platform.machine()]
    refuse = (_RETURN, 0, 0, _ENOSYS)
    program = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), refuse]
    program += [(_LOAD, 0, 0, _NUMBER), (_IF_ANY_BIT, 0, 1, _X32_CALLS), refuse]
    for numbers in _REFUSED.values():
        program += [(_IF_EQUAL, 0, 1, numbers[column]), refuse]
    program += [(_IF_EQUAL, 0, 3, _CLONE[column]), (_LOAD, 0, 0, _FIRST_ARGUMENT)]
    program += [(_IF_ANY_BIT, 0, 1, _CLONE_NEWUSER), refuse, (_RETURN, 0, 0, _ALLOW)]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
