"""Mounts FUSE at a folder, and runs a command. Start it under `unshare --mount`.

The daemon answers no request by itself. As the protocol asks, it answers an interrupt with EINTR.
"""

import ctypes
import errno
import os
import struct
import subprocess
import sys
import threading

INIT, INTERRUPT = 26, 36
HEADER = 40

os.makedirs(sys.argv[1], exist_ok=True)
device = os.open("/dev/fuse", os.O_RDWR)
options = f"fd={device},rootmode=40000,user_id=0,group_id=0"
assert ctypes.CDLL(None).mount(b"slow", sys.argv[1].encode(), b"fuse", 0, options.encode()) == 0


def serve():
    while request := os.read(device, 1 << 20):
        kind, number = struct.unpack_from("=IQ", request, 4)
        if kind == INIT:
            os.write(device, struct.pack("IiQ4I2HI", 40, 0, number, 7, 22, 0, 0, 0, 0, 4096))
        elif kind == INTERRUPT:
            os.write(device, struct.pack("Ii", 16, -errno.EINTR) + request[HEADER : HEADER + 8])


threading.Thread(target=serve, daemon=True).start()
os._exit(subprocess.call(sys.argv[2:]))
