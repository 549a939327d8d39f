"""The system calls that a sandboxed command may make, compiled by libseccomp. Any other does not exist for it."""

import ctypes
import errno
import mmap
import os
import socket
from collections.abc import Iterator
from functools import cache

ALLOW, ASK_WARDEN, FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
Test = tuple[int, int, int]  # an argument's position, a mask, and the value that it must then have

_HARMLESS = """
    read write readv writev pread64 pwrite64 preadv pwritev preadv2 pwritev2 lseek close close_range dup dup2 dup3
    pipe pipe2 sendfile splice tee copy_file_range fadvise64 readahead fsync fdatasync ftruncate flock
    stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat getdents
    getdents64 getcwd chdir fchdir umask mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2 link linkat
    symlink symlinkat brk munmap mremap mprotect madvise msync mincore membarrier mbind get_mempolicy
    execve execveat fork vfork exit exit_group wait4 waitid set_tid_address set_robust_list rseq arch_prctl prctl futex
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend rt_sigpending rt_sigtimedwait sigaltstack signalfd4 pause
    restart_syscall poll ppoll select pselect6 epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2
    nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times alarm getitimer setitimer
    timer_create timer_settime timer_gettime timer_delete timerfd_create timerfd_settime timerfd_gettime
    getpid getppid gettid getpgid getpgrp getsid setpgid setsid getuid geteuid getgid getegid getresuid getresgid
    getgroups setuid setgid setresuid setresgid capget getrlimit setrlimit getrusage getpriority getrandom getcpu
    uname sysinfo sched_yield sched_getaffinity sched_getparam sched_getscheduler sched_get_priority_min
    sched_get_priority_max sendto sendmsg recvfrom recvmsg shutdown getsockname getpeername getsockopt
"""
# Landlock does not cover these, and each has honest uses inside the sandbox.
WATCHED = ("chmod", "fchmod", "fchmodat", "utimensat", "kill", "tkill", "tgkill")
_REFUSED = {
    errno.EACCES: "socket connect bind",
    errno.EPERM: "chown fchown lchown fchownat",
    errno.ENOTSUP: "getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr setxattr lsetxattr fsetxattr "
    "removexattr lremovexattr fremovexattr fallocate",
}
_INT = 0xFFFFFFFF
_SET_ID = 0o6000
_CREATING = os.O_CREAT | (os.O_TMPFILE & ~os.O_DIRECTORY)
_NEW_NAMESPACE_OR_UNTRACED = 0x7E820000
_FCNTL = (0, 1, 2, 3, 4, 5, 6, 7, 36, 37, 38, 1030, 1032)  # flags, locks and copies: none that signals a process
_IOCTL = (
    0x5401,
    0x540F,
    0x5413,
    0x541B,
    0x5421,
    0x5450,
    0x5451,
    0x802C542A,
    0x40049409,
)  # "is it a tty", flags, reflink


class _Comparison(ctypes.Structure):
    _fields_ = (("arg", ctypes.c_uint), ("op", ctypes.c_int), ("mask", ctypes.c_uint64), ("value", ctypes.c_uint64))


def number_of(name: str) -> int:
    """Negative if this processor has no such call."""
    return int(_library().seccomp_syscall_resolve_name(name.encode()))


@cache
def program(landlock_abi: int) -> bytes:
    """Raises OSError if it cannot be built."""
    library, masked_equal = _library(), 7
    context = ctypes.c_void_p(library.seccomp_init(FAIL | errno.ENOSYS))
    try:
        for action, name, tests in _rules(landlock_abi):
            if (number := number_of(name)) >= 0:
                given = (_Comparison * len(tests))(*(_Comparison(arg, masked_equal, *rest) for arg, *rest in tests))
                _check(library.seccomp_rule_add_array(context, action, number, len(tests), given))
        with os.fdopen(os.memfd_create("filter"), "rb") as file:
            _check(library.seccomp_export_bpf(context, file.fileno()))
            file.seek(0)
            return file.read()
    finally:
        library.seccomp_release(context)


def _rules(landlock_abi: int) -> Iterator[tuple[int, str, list[Test]]]:
    yield from ((ALLOW, name, []) for name in _HARMLESS.split())
    yield from ((ASK_WARDEN, name, []) for name in WATCHED)
    yield from ((FAIL | code, name, []) for code, names in _REFUSED.items() for name in names.split())
    yield from ((ALLOW, "fcntl", [(1, _INT, command)]) for command in _FCNTL)
    yield from ((ALLOW, "ioctl", [(1, _INT, request)]) for request in _IOCTL)
    yield from ((ALLOW, name, [(0, _INT, 0)]) for name in ("prlimit64", "sched_setaffinity"))  # for itself alone
    # Memory that is both shared and anonymous would escape every count.
    yield from ((ALLOW, "mmap", [(3, flag, 0)]) for flag in (mmap.MAP_SHARED, mmap.MAP_ANONYMOUS))
    yield ALLOW, "clone", [(0, _NEW_NAMESPACE_OR_UNTRACED, 0)]
    # A pipe between its own processes. A datagram pair could be aimed at any named socket.
    for kind in (socket.SOCK_STREAM, socket.SOCK_SEQPACKET):
        yield ALLOW, "socketpair", [(0, _INT, socket.AF_UNIX), (1, 0xF, kind)]
    yield from ((ALLOW, name, [(mode, _SET_ID, 0)]) for name, mode in (("creat", 1), ("mknod", 1), ("mknodat", 2)))
    # Before its third version, Landlock lets a file be emptied by whoever may read it.
    openings = [(os.O_TRUNC, 0), (os.O_ACCMODE, os.O_WRONLY), (os.O_ACCMODE, os.O_RDWR)]
    if landlock_abi >= 3:
        openings = [(0, 0)]
        yield ALLOW, "truncate", []
    for name, flags in (("open", 1), ("openat", 2)):
        for mask, value in openings:
            yield ALLOW, name, [(flags, mask | _CREATING, value)]
            yield ALLOW, name, [(flags, mask, value), (flags + 1, _SET_ID, 0)]


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libseccomp.so.2")
    library.seccomp_init.restype = ctypes.c_void_p
    return library


def _check(result: int) -> None:
    if result < 0:
        raise OSError(-result, f"libseccomp: {os.strerror(-result)}")
