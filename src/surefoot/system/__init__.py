"""What the operating system provides: cgroups, memory, child processes, sockets and files."""
