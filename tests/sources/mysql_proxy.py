"""A proxy in front of a MySQL server, which can stall, refuse statements, and end TLS as ProxySQL does."""

import socket
import socketserver
import ssl
import struct
import threading
from contextlib import contextmanager, suppress

import sqlalchemy as sa
from pymysql.constants import CLIENT


@contextmanager
def proxied(db, *, stall_at=None, refuse=lambda statement: None, certificates=None):
    """Give the URL of `db` through the proxy.

    It passes on nothing from the server's first packet that holds `stall_at`. `refuse` gives the error code
    for a statement, if any. With `certificates`, the client's link is encrypted and the server's is not.
    """
    url, closed = sa.make_url(db.url), threading.Event()

    class Link(socketserver.BaseRequestHandler):
        def handle(self):
            self.extra_packets = 0  # of the login, on the client's side
            with socket.create_connection((url.host, url.port)) as self.server, suppress(OSError):
                self.client = self.start_tls() if certificates else self.request
                for end in (self.client, self.server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                answers = threading.Thread(target=self.answer)
                answers.start()
                with self.client:
                    self.ask()
                    if not answers.is_alive():  # a stalled link does not tell the server that it has ended
                        closed.wait()
                    self.server.shutdown(socket.SHUT_RDWR)
                    answers.join()

        def start_tls(self):
            _, greeting = receive(self.server)
            greeting[greeting.index(0) + 15] |= CLIENT.SSL >> 8
            send(self.request, 0, greeting)
            receive(self.request)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificates.server_cert, certificates.server_key)
            client = context.wrap_socket(self.request, server_side=True)
            _, login = receive(client)
            login[1] &= ~(CLIENT.SSL >> 8)
            send(self.server, 1, login)
            self.extra_packets = 1
            return client

        def ask(self):
            with suppress(OSError):
                while True:
                    number, packet = receive(self.client)
                    if number == 0:
                        self.extra_packets = 0
                    if number == 0 and (code := refuse(packet[1:].decode(errors="replace"))):
                        send(self.client, 1, struct.pack("<BH", 0xFF, code) + b"#42000Not supported")
                    else:
                        send(self.server, number - self.extra_packets, packet)

        def answer(self):
            with suppress(OSError):
                while True:
                    number, packet = receive(self.server)
                    if stall_at is not None and stall_at in packet:
                        return
                    send(self.client, number + self.extra_packets, packet)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Link) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield url.set(port=proxy.server_address[1]).render_as_string(hide_password=False)
        finally:
            closed.set()
            proxy.shutdown()


def receive(end):
    header = exactly(end, 4)
    return header[3], exactly(end, int.from_bytes(header[:3], "little"))


def exactly(end, size):
    data = bytearray()
    while len(data) < size:
        if not (more := end.recv(size - len(data))):
            raise ConnectionResetError
        data += more
    return data


def send(end, number, packet):
    end.sendall(len(packet).to_bytes(3, "little") + bytes([number]) + packet)
