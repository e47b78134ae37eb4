"""Runs a command behind a proxy that serves nothing, and fails with what was asked of that proxy."""

import os
import socket
import subprocess
import sys
import threading

asked = []


def note(listener):
    while True:
        with listener.accept()[0] as client:
            asked.append(client.recv(200).partition(b"\r")[0])


with socket.create_server(("127.0.0.1", 0)) as listener:
    threading.Thread(target=note, args=[listener], daemon=True).start()
    names = [case(f"{scheme}_proxy") for scheme in ("http", "https") for case in (str.lower, str.upper)]
    proxy = dict.fromkeys(names, f"http://127.0.0.1:{listener.getsockname()[1]}")
    code = subprocess.run(sys.argv[1:], env=os.environ | proxy).returncode
    sys.exit(f"It tried to reach {asked}" if asked else code)
