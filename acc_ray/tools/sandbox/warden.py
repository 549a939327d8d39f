"""The parent of one sandboxed command: it confines the command, traces all its processes and holds them to limits.

It runs as a script, and imports next to nothing, since its start is most of what the sandbox costs. Its orders come on
standard input, whose end stops the command. If the warden dies, the kernel kills all that it traces.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import ctypes
import errno
import marshal
import os
import resource
import select
import struct
import sys
import time

libc = ctypes.CDLL(None, use_errno=True)
TICK = 0.02
AT_FDCWD, AT_SYMLINK_NOFOLLOW, WAIT_ALL = -100, 0x100, 0x40000000
PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 36, 38
PTRACE_CONT, PTRACE_SEIZE, TRACE_ALL_AND_KILL_AT_EXIT = 7, 0x4206, 0x10000E
LANDLOCK_CREATE, LANDLOCK_ADD, LANDLOCK_RESTRICT = 444, 445, 446
MAY_READ, MAY_MAKE_DEVICES, FOR_FILES = 0b1101, 1 << 6 | 1 << 11, 0b111 | 1 << 14
NOTICE_RECEIVE, NOTICE_ANSWER = 0xC0502100, 0xC0182101


class Orders:
    command: list[str]
    environment: dict[str, str]
    folder: str
    scratch: str
    readable: list[str]
    writable: list[str]
    landlock_abi: int
    filter: bytes
    numbers: dict[str, int]  # of system calls
    seconds: float
    memory_mb: int
    processes: int
    output_bytes: int
    file_mb: int


class Stop(Exception):
    """Names the limit that was reached."""


def call(name: str, *arguments: object) -> int:
    result = int(getattr(libc, name)(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))
    if result < 0:
        raise OSError(code := ctypes.get_errno(), f"{name}: {os.strerror(code)}")
    return result


def confine(orders: Orders) -> int:
    """For this process and all that come of it. Returns the descriptor on which its watched calls arrive."""
    os.setsid()
    os.chdir(orders.folder)
    os.nice(5)  # so that the warden and the agent get their turns
    limits = {resource.RLIMIT_DATA: orders.memory_mb << 20, resource.RLIMIT_FSIZE: orders.file_mb << 20}
    for limit, most in (limits | {resource.RLIMIT_CORE: 0, resource.RLIMIT_NOFILE: 1024}).items():
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (most if hard < 0 else min(most, hard),) * 2)
    every_right = (1 << min(12 + orders.landlock_abi, 15)) - 1
    ruleset = call("syscall", LANDLOCK_CREATE, struct.pack("Q", every_right), 8, 0)
    for paths, rights in ((orders.readable, MAY_READ), (orders.writable, every_right & ~MAY_MAKE_DEVICES)):
        for path in paths:
            if os.readlink(f"/proc/self/fd/{(opened := os.open(path, os.O_PATH))}") != path:
                raise OSError(f"{path} has become a link to another place")
            rule = struct.pack("=Qi", rights if os.path.isdir(path) else rights & FOR_FILES, opened)
            call("syscall", LANDLOCK_ADD, ruleset, 1, rule, 0)
    call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call("syscall", orders.numbers["capset"], struct.pack("Ii", 0x20080522, 0), bytes(24))  # root keeps no privilege
    call("syscall", LANDLOCK_RESTRICT, ruleset, 0)
    code, set_filter, with_listener = ctypes.create_string_buffer(orders.filter), 1, 8
    program = struct.pack("HP", len(orders.filter) // 8, ctypes.addressof(code))
    return call("syscall", orders.numbers["seccomp"], set_filter, with_listener, program)


def start(orders: Orders, output: int) -> tuple[int, int]:
    """The command's process, and its listener. Raises OSError, with nothing run, if any guard cannot be set."""
    ours, theirs = _socket.socketpair(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    if not (pid := os.fork()):
        try:
            ours.close()
            for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (output, 1), (output, 2)):
                os.dup2(source, target)
            for ignored_by_python in (_signal.SIGPIPE, _signal.SIGXFSZ):
                _signal.signal(ignored_by_python, _signal.SIG_DFL)
            theirs.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("i", confine(orders)))])
            if theirs.recv(1):
                os.execve(orders.command[0], orders.command, orders.environment)
        except OSError as error:
            theirs.send(str(error).encode())
            print(error, flush=True)
        finally:
            os._exit(127)
    theirs.close()
    said, passed, _, _ = ours.recvmsg(1024, _socket.CMSG_SPACE(4))
    if not passed:
        raise OSError(said.decode())
    call("ptrace", PTRACE_SEIZE, pid, 0, TRACE_ALL_AND_KILL_AT_EXIT)
    ours.send(b".")
    return pid, struct.unpack("i", passed[0][2])[0]


def figures_of(task: int, name: str = "status") -> dict[str, int]:
    try:
        with open(f"/proc/{task}/{name}", "rb") as file:
            fields = [
                line.split() for line in file if line.startswith((b"Tgid", b"TracerPid", b"RssAnon", b"Pss_Anon"))
            ]
    except OSError:
        return {}
    return {field[0].decode().rstrip(":"): int(field[1]) for field in fields}


def remove(scratch: str) -> None:
    """Whatever the command left there, at any depth and with any mode. These programs follow no link inside it."""
    try:
        os.unlink(f"{scratch}/.script")
        os.rmdir(scratch)
    except OSError:
        script = 'exec >/dev/null 2>&1; chmod -R u+rwx "$0"; rm -rf "$0"'
        os.spawnve(os.P_WAIT, "/bin/sh", ["sh", "-c", script, scratch], {"PATH": "/usr/bin:/bin"})


class Warden:
    def __init__(self, orders: Orders) -> None:
        self.orders, self.output = orders, bytearray()
        self.code: int | None = None
        call("prctl", PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.pipe, inlet = os.pipe()
        self.leader, self.listener = start(orders, inlet)
        os.close(inlet)
        self.live, self.dead = {self.leader}, set[int]()

    def watch(self) -> None:
        """Until the command ends. Raises Stop at a limit."""
        stirred, stir = os.pipe2(os.O_NONBLOCK)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        _signal.set_wakeup_fd(stir, warn_on_full_buffer=False)
        watched = select.poll()
        for source in (0, stirred, self.pipe, self.listener):
            watched.register(source, select.POLLIN)
        began = measured = time.monotonic()
        while self.follow_processes() is None:
            for source, events in watched.poll(TICK * 1000):
                if source == 0:
                    raise Stop("caller")
                if not events & select.POLLIN:
                    watched.unregister(source)
                elif source == self.listener:
                    self.answer()
                elif source == self.pipe:
                    self.collect()
                else:
                    os.read(stirred, 4096)
            if (now := time.monotonic()) - began > self.orders.seconds:
                raise Stop("seconds")
            if now - measured > TICK:
                measured = now
                self.measure_memory()

    def follow_processes(self) -> int | None:
        """Each new process or thread waits for the warden before it runs, so the count is exact."""
        for _ in range(256):
            task, status = os.waitpid(-1, os.WNOHANG | WAIT_ALL)
            if not task:
                break
            if os.WIFSTOPPED(status):
                self.live.add(task)
                if len(self.live | self.dead) > self.orders.processes:  # one that nobody has waited for holds its id
                    self.dead = {each for each in self.dead if os.path.exists(f"/proc/{each}")}
                    if len(self.live | self.dead) > self.orders.processes:
                        raise Stop("processes")
                libc.ptrace(PTRACE_CONT, task, None, ctypes.c_long(0 if status >> 16 else os.WSTOPSIG(status)))
                continue
            self.live.discard(task)
            self.dead.add(task)
            if task == self.leader:
                self.code = os.waitstatus_to_exitcode(status)
                break
        return self.code

    def measure_memory(self) -> None:
        most = self.orders.memory_mb << 10
        held = {each["Tgid"]: each["RssAnon"] for each in map(figures_of, self.live) if "RssAnon" in each}
        # The quick figure counts a page once for each fork that shares it. The exact one is slow.
        exact = (figures_of(task, "smaps_rollup").get("Pss_Anon", quick) for task, quick in held.items())
        if sum(held.values()) > most and sum(exact) > most:
            raise Stop("memory_mb")

    def collect(self) -> bool:
        self.output += (piece := os.read(self.pipe, 1 << 16))
        if len(self.output) > self.orders.output_bytes:
            raise Stop("output_bytes")
        return bool(piece)

    def end_all(self) -> None:
        for task in filter(self.is_ours, self.live):
            libc.kill(task, _signal.SIGKILL)
        while True:
            try:
                task, status = os.waitpid(-1, WAIT_ALL)
            except ChildProcessError:
                return
            if os.WIFSTOPPED(status):
                libc.kill(task, _signal.SIGKILL)

    def is_ours(self, task: int) -> bool:
        return figures_of(task).get("TracerPid") == os.getpid()

    def answer(self) -> None:
        notice = ctypes.create_string_buffer(80)
        if libc.ioctl(self.listener, ctypes.c_ulong(NOTICE_RECEIVE), notice) < 0:
            return  # its caller was interrupted
        ticket, task, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", notice.raw)
        name = next(name for name, known in self.orders.numbers.items() if known == number)
        failure, go_ahead = 0, name.endswith("kill")
        try:
            if go_ahead:
                self.check_target(ctypes.c_int(arguments[0]).value)
            else:
                self.change_file(task, name, arguments)
        except (OSError, ValueError, OverflowError) as error:
            failure, go_ahead = getattr(error, "errno", None) or errno.EFAULT, False
        libc.ioctl(self.listener, ctypes.c_ulong(NOTICE_ANSWER), struct.pack("QqiI", ticket, 0, -failure, go_ahead))

    def check_target(self, target: int) -> None:
        in_group = target < -1 and any(libc.getpgid(task) == -target for task in self.live)
        if not (target == 0 or in_group or self.is_ours(target)):
            raise OSError(errno.ESRCH, "")

    def change_file(self, task: int, name: str, arguments: list[int]) -> None:
        """Sets a mode or times on the caller's behalf, on a file that is held open while it is judged."""
        first, second, third, fourth = arguments[:4]
        forms = {"chmod": (AT_FDCWD, first, second), "fchmod": (first, 0, second)}
        base, pointer, value = forms.get(name, (first, second, third))
        base = ctypes.c_int(base).value
        path = f"/proc/{task}/cwd" if base == AT_FDCWD else f"/proc/{task}/fd/{base}"
        with open(f"/proc/{task}/mem", "rb", buffering=0) as memory:
            if pointer and (given := os.fsdecode(os.pread(memory.fileno(), 4096, pointer).partition(b"\0")[0])):
                path = os.path.join(path, given.replace("/proc/self/", f"/proc/{task}/", 1))
            times = os.pread(memory.fileno(), 32, value).ljust(32, b"\0") if name == "utimensat" and value else None
        follow = not (name == "utimensat" and pointer and fourth & AT_SYMLINK_NOFOLLOW)
        file = os.open(path, os.O_PATH | (0 if follow else os.O_NOFOLLOW))
        try:
            real = os.readlink(held := f"/proc/self/fd/{file}")
            if not any(f"{real}/".startswith(f"{root}/") for root in self.orders.writable if os.path.isdir(root)):
                raise OSError(errno.EACCES, "")
            if name == "utimensat":
                call("utimensat", AT_FDCWD, held.encode(), times, 0)
            else:
                os.chmod(held, value & 0o777)
        finally:
            os.close(file)


def supervise(orders: Orders) -> tuple[bytes, int | None, str | None]:
    try:
        warden = Warden(orders)
    except OSError as error:
        sys.exit(str(error))
    limit = None
    try:
        try:
            warden.watch()
        finally:
            warden.end_all()
        while warden.collect():
            pass
    except Stop as stop:
        limit = stop.args[0]
    return bytes(warden.output[: orders.output_bytes]), warden.code, limit


def main() -> None:
    orders = Orders()
    vars(orders).update(marshal.load(sys.stdin.buffer))
    try:
        report = supervise(orders)
    finally:
        remove(orders.scratch)
    sys.stdout.buffer.write(marshal.dumps(report))
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
