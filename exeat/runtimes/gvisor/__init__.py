"""The gvisor runtime: runsc, inside a namespace sandbox whose files and network it passes on.

    launcher (runtime.py)
      └─ keeper (keeper.py)           the namespace runtime's
           └─ init (keeper.py)        builds the sandbox, and starts runsc in it
                └─ gVisor's kernel
                     └─ guest (guest.py)    process 1 there
                          └─ the command

So whatever breaks out of gVisor is still in a sandbox, whose only way out is the sidecar.
"""
