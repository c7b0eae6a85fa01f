"""What stays in a lasting sandbox, and runs its commands.

    manager                      believes nothing that comes back
      └─ resident (loop.py)      carries every command's streams over one pair of sockets
           └─ shepherd           one for each command: whatever that starts stays below it
                └─ the command

It is init itself where init shares the commands' kernel. Under gVisor and QEMU it runs
from copies of `MODULES`, as gVisor's process 1 and as the machine's one command.
"""

MODULES = (
    *("namespace/channel.py", "namespace/command.py", "namespace/linux.py"),
    *("resident/job.py", "resident/loop.py", "resident/shepherd.py", "resident/wire.py"),
)
"""All that the resident imports beyond the standard library."""
