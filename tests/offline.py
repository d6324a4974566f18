"""Run a command with no network but its own loopback: `unshare --net python offline.py COMMAND ...`."""

import fcntl
import os
import socket
import struct
import sys

SET_FLAGS, UP, NAME_AND_FLAGS = 0x8914, 1, "16sH22x"

if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_FLAGS, struct.pack(NAME_AND_FLAGS, b"lo", UP))
    os.execv(sys.argv[1], sys.argv[1:])
