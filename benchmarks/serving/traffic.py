"""A load generator that checks every answer. It is cheap, since it shares the cores with the server."""

import asyncio
import json
import time
from collections import Counter, deque
from itertools import cycle

import httptools

LOST_AFTER_S = 70  # past the server's own deadline


class Traffic:
    """Posts each of `cases`, pairs of an image and its probabilities, in turn to a port on loopback."""

    def __init__(self, port, cases, query=""):
        head = "POST /predict{} HTTP/1.1\r\nHost: bench\r\nContent-Length: {}\r\n\r\n"
        self._cases = cycle(
            [(head.format(query, len(image)).encode() + image, right) for image, right in cases]
        )
        self._port = port
        self._idle = deque()
        self._connections, self._opening = [], []
        self.outcomes = Counter()  # by status, and "wrong" and "lost"
        self.latencies = []  # of answered requests
        self.sent = 0

    async def open(self, count):
        loop = asyncio.get_running_loop()
        for _ in range(count):
            _, connection = await loop.create_connection(lambda: _Connection(self), "127.0.0.1", self._port)
            self._connections.append(connection)
            self._idle.append(connection)
        return self

    async def as_fast_as_answered(self, seconds):
        """Each connection sends its next request when the last is answered."""
        await self._run(seconds, lambda elapsed: len(self._idle))

    async def at_rate(self, rate, seconds):
        """Sends on schedule, however the server fares, as long as a connection is free."""
        await self._run(seconds, lambda elapsed: min(int(rate * elapsed) - self.sent, len(self._idle)))

    async def _run(self, seconds, due):
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            for _ in range(due(elapsed)):
                self._idle.pop().send(*next(self._cases))
                self.sent += 1
            await asyncio.sleep(0.001)
        while self.outcomes.total() < self.sent and time.perf_counter() - start < seconds + LOST_AFTER_S:
            await asyncio.sleep(0.01)
        self.outcomes["lost"] = self.sent - self.outcomes.total()
        await asyncio.gather(*self._opening)
        for connection in self._connections:
            connection.transport.close()

    def finish(self, connection, outcome, seconds):
        self.outcomes[outcome] += 1
        if outcome == 200:
            self.latencies.append(seconds)
        if connection.is_reusable:
            self._idle.append(connection)
        else:  # a busy worker has asked us to connect anew
            self._opening.append(asyncio.create_task(self.open(1)))

    def forget(self, connection):
        if connection in self._idle:
            self._idle.remove(connection)


class _Connection(asyncio.Protocol):
    def __init__(self, traffic):
        self._traffic = traffic
        self._parser = httptools.HttpResponseParser(self)

    def connection_made(self, transport):
        self.transport = transport

    def connection_lost(self, error):
        self._traffic.forget(self)

    def send(self, request, right):
        self._right, self._body, self._sent_at = right, b"", time.perf_counter()
        self.transport.write(request)

    def data_received(self, data):
        self._parser.feed_data(data)

    def on_headers_complete(self):
        self.is_reusable = self._parser.should_keep_alive()

    def on_body(self, data):
        self._body += data

    def on_message_complete(self):
        outcome = self._parser.get_status_code()
        if outcome == 200:
            [prediction] = json.loads(self._body)["predictions"]
            if any(abs(a - b) > 1e-5 for a, b in zip(prediction["probabilities"], self._right, strict=True)):
                outcome = "wrong"
        self._traffic.finish(self, outcome, time.perf_counter() - self._sent_at)
