"""A virtual machine, whose QEMU runs inside a namespace sandbox.

    launcher (runtime.py, image.py)
      └─ namespace sandbox             its only network is the sidecar; its files are the view
           └─ monitor (monitor.py)     holds the streams, and is all that hears the guest
                └─ QEMU (machine.py)   shares the view by 9p, and the network by user-mode TCP/IP
                     └─ init (guest.py)
                          └─ the command

So a guest that breaks out of QEMU is still in a sandbox, and can say no more to the launcher than
any sandbox can. Only `runtime.py`, `image.py` and `kvm.py` may import beyond the standard library
and this package.
"""
