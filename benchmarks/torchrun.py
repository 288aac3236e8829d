"""The command that starts gloo ranks on this machine."""

import sys


def torchrun(ranks: int) -> list[object]:
    """They talk over loopback alone. What follows in the command is the script, or `-m` and a module."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    return ["env", "GLOO_SOCKET_IFNAME=lo", *launcher, "--nproc-per-node", ranks]
