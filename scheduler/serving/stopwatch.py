"""Divides one request's time into its queue, prefill, decode and pauses."""

from lahar.protocol.timing import RequestTimes


class Stopwatch:
    def __init__(self, now_ns: int) -> None:
        self.times = RequestTimes()
        self.has_started = self._has_tokens = False
        self.moves = 0
        self._since_ns = self._last_ns = now_ns

    def started(self, now_ns: int) -> None:
        """A step took part of its prompt."""
        if not self.has_started:
            self.times = RequestTimes(queue_ns=now_ns - self._since_ns)
            self.has_started, self._since_ns, self._last_ns = True, now_ns, now_ns

    def token(self, now_ns: int, preemptions: int) -> bool:
        """Whether `times` changed. Only `stopped` adds plain decoding, as that costs less."""
        last_ns, self._last_ns = self._last_ns, now_ns
        if (preemptions, self.moves) != (self.times.preemptions, self.times.moves):
            self.times = self.times._replace(
                decode_ns=self.times.decode_ns + last_ns - self._since_ns,
                paused_ns=self.times.paused_ns + now_ns - last_ns,
                preemptions=preemptions,
                moves=self.moves,
            )
        elif self._has_tokens:
            return False
        else:
            self.times = self.times._replace(prefill_ns=now_ns - last_ns)
        self._has_tokens, self._since_ns = True, now_ns
        return True

    def stopped(self, now_ns: int) -> RequestTimes:
        if not self._has_tokens:
            self.started(now_ns)
            return self.times._replace(prefill_ns=now_ns - self._since_ns)
        return self.times._replace(decode_ns=self.times.decode_ns + self._last_ns - self._since_ns)
