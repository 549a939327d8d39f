"""Commands under the kernel's guard: Landlock for files, seccomp for system calls, a tracing parent for limits."""
