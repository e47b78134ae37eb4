"""Lets a sandbox that has no network reach one port of this machine's loopback.

A small program listens on that port inside the sandbox, passes the listener out, and then becomes the command.
"""

import contextlib
import socket
import sys
import threading
from collections.abc import Iterator

_LISTEN = """
import _signal, _socket, os, sys
link = _socket.socket(fileno=int(sys.argv[1]))
listener = _socket.socket()
listener.bind(("127.0.0.1", int(sys.argv[2])))
listener.listen(128)
link.sendmsg([b"l"], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, listener.fileno().to_bytes(4, sys.byteorder))])
link.close()
for ignored_by_python in (_signal.SIGPIPE, _signal.SIGXFSZ):
    _signal.signal(ignored_by_python, _signal.SIG_DFL)
os.execvp(sys.argv[3], sys.argv[3:])
"""
_CHUNK_BYTES = 2**16


def listening(port: int, link: int) -> list[str]:
    """Returns the words that start the listener before a command. `link` is a descriptor from `serving`."""
    return [sys.executable, "-I", "-S", "-c", _LISTEN, str(link), str(port)]


@contextlib.contextmanager
def serving(port: int) -> Iterator[int]:
    """Relays the sandbox's connections until the block ends. Yields the descriptor that the command must inherit."""
    ours, theirs = socket.socketpair()
    listeners: list[socket.socket] = []
    threading.Thread(target=_serve, args=[ours, listeners, port], daemon=True).start()
    try:
        with theirs:
            yield theirs.fileno()
    finally:
        for listener in listeners:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # which ends the wait in `accept`


def _serve(link: socket.socket, listeners: list[socket.socket], port: int) -> None:
    with link:
        descriptors = socket.recv_fds(link, 1, 1)[1]
    for descriptor in descriptors:  # there is none if the sandbox did not start
        with socket.socket(fileno=descriptor) as listener, contextlib.suppress(OSError):
            listeners.append(listener)
            while True:
                threading.Thread(target=_join, args=[listener.accept()[0], port], daemon=True).start()


def _join(inside: socket.socket, port: int) -> None:
    with inside, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as outside:
        replies = threading.Thread(target=_copy, args=[outside, inside], daemon=True)
        replies.start()
        _copy(inside, outside)
        replies.join()


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(_CHUNK_BYTES):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
