"""The runtimes in which another program, the engine, makes the container: bubblewrap and oci.

    launcher (sandbox.py)
      └─ keeper (keeper.py)         enters the container to add the listeners and the files
           └─ the engine            bwrap, podman or docker
                └─ init (init.py)   process 1, under all of the engine's restrictions
                     └─ the command

The engine is given no network and none of the agent's files. The keeper adds both with the
namespace runtime's code, so each guard is written once.
"""

OWN = ".exeat"  # at the container's top, until the command starts: init's Python and its socket
SOCKET = f"/{OWN}/socket"
CAPABILITIES = ("CAP_SETGID", "CAP_SETPCAP", "CAP_SETUID")  # init needs them to give up the rest
