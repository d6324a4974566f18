"""Run a command with no network but its own loopback: `unshare --net python offline.py COMMAND ...`."""

import fcntl
import os
import socket
import struct
import sys

SET_FLAGS, UP, NAME_AND_FLAGS = 0x8914, 1, "16sH22x"
SET_ADDRESS, NAME_AND_ADDRESS = 0x8916, "16sH2x4s16x"

if __name__ == "__main__":
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_FLAGS, struct.pack(NAME_AND_FLAGS, b"lo", UP))
        # With 127.0.0.1 alone, getaddrinfo takes the machine to have no IPv4, and Slurm does not start.
        second = struct.pack(NAME_AND_ADDRESS, b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2"))
        fcntl.ioctl(handle, SET_ADDRESS, second)
    os.execv(sys.argv[1], sys.argv[1:])
