"""The way to Redis, direct or by its Sentinels, and events over it."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from broker.stores.config import RedisConfig, read_password
from broker.stores.errors import Unavailable
from broker.stores.topics import Topics
from policies.errors import Code, ExeatError

TIMEOUT = 2.0  # seconds
SENTINEL_TIMEOUT = 0.5
PREFIX = "exeat:1"  # with the version of what is stored

log = logging.getLogger(__name__)


class Redis:
    def __init__(self, config: RedisConfig) -> None:
        first = urlsplit(config.url or config.sentinels[0])
        self.database = int(first.path.strip("/") or 0)
        link: dict[str, Any] = {
            "socket_timeout": TIMEOUT,
            "socket_connect_timeout": TIMEOUT,
            "retry": Retry(NoBackoff(), 0),  # only a caller knows what may be done twice
            "protocol": 2,
        }
        if first.scheme == "rediss":
            authorities = str(config.ca_file) if config.ca_file else None
            link |= {"ssl": True, "ssl_check_hostname": True, "ssl_ca_certs": authorities}
        master: dict[str, Any] = link | {
            "db": self.database,
            "username": unquote(first.username or "") or None,
            "password": read_password(config.password, "Redis"),
            "max_connections": 1024,
        }
        self.failing = False  # at its last use
        self._sentinels: list[Any] = []
        self._client: Any
        if config.master:
            asking = link | dict.fromkeys(
                ("socket_timeout", "socket_connect_timeout"), SENTINEL_TIMEOUT
            )
            asking["password"] = read_password(config.sentinel_password, "the Sentinels")
            places = [
                (url.hostname or "", url.port or 26379) for url in map(urlsplit, config.sentinels)
            ]
            watchers: Any = redis.Sentinel(places, sentinel_kwargs=asking)
            self._sentinels = watchers.sentinels
            self._client = watchers.master_for(config.master, **master)
        else:
            self._client = redis.Redis(first.hostname or "", first.port or 6379, **master)
        try:
            self._probe(self._client)
        except (redis.RedisError, OSError) as error:
            self.close()
            reason = f"cannot connect to Redis: {_told(error)}"
            raise ExeatError(reason, "check stores.redis, and that the server runs") from None

    def close(self) -> None:
        for client in (self._client, *self._sentinels):
            client.close()

    @contextmanager
    def client(self, code: Code = Code.LEDGER_FAILED) -> Iterator[Any]:
        try:
            yield self._client
            self.failing = False
        except (redis.RedisError, OSError) as error:
            if not self.failing:
                log.warning("Redis failed: %s", _told(error))
            self.failing = True
            # The others lead to the same server, which may be gone or no longer the master.
            self._client.connection_pool.disconnect(inuse_connections=False)
            raise Unavailable("Redis", _cause(error), code) from None

    def check(self) -> None:
        with self.client() as client:
            self._probe(client)

    @staticmethod
    def _probe(client: Any) -> None:
        client.set(f"{PREFIX}:probe", "", ex=60)  # a full or read-only server still answers PING


class RedisEvents(Topics):
    def __init__(self, server: Redis) -> None:
        self._redis = server
        self._channel = f"{PREFIX}:events:{server.database}"  # databases share their channels
        self._subscription: Any = self._subscribed()
        super().__init__()

    def close(self) -> None:
        super().close()
        self._unsubscribe()

    def _send(self, event: bytes) -> None:
        with self._redis.client() as client:
            client.publish(self._channel, event)

    def _receive(self) -> list[bytes]:
        self._subscription = self._subscription or self._subscribed()
        try:
            got = self._subscription.get_message(timeout=0.1)
            self._check_pulse(heard=bool(got))
        except (redis.RedisError, OSError) as error:
            self._unsubscribe()
            raise Unavailable("Redis", _cause(error)) from None
        return [got["data"]] if got and got["type"] == "message" else []

    def _check_pulse(self, heard: bool) -> None:
        """A master that froze or vanished hangs up on nobody, and the events go to its heir."""
        now = time.monotonic()
        if heard:
            self._ping_at, self._pinged = now + TIMEOUT, False
        elif now > self._ping_at:
            if self._pinged:
                raise redis.TimeoutError
            self._subscription.ping()
            self._ping_at, self._pinged = now + TIMEOUT, True

    def _subscribed(self) -> Any:
        self._ping_at, self._pinged = time.monotonic() + TIMEOUT, False
        with self._redis.client() as client:
            subscription = client.pubsub()
            try:
                subscription.subscribe(self._channel)
                subscription.get_message(timeout=TIMEOUT)  # that it has begun
            except BaseException:
                subscription.close()
                raise
            return subscription

    def _unsubscribe(self) -> None:
        if self._subscription:
            self._subscription.close()
        self._subscription = None


def _told(error: Exception) -> str:
    """For the operator. redis-py would describe each Sentinel's client, and quote commands."""
    if isinstance(error, redis.sentinel.MasterNotFoundError):
        return "no Sentinel that answers knows a working master of that name"
    return str(error).rpartition("caused error: ")[2][:300]


def _cause(error: Exception) -> str:
    """For agents too, so it names no host."""
    if isinstance(error, redis.TimeoutError):
        return f"no answer within {TIMEOUT:g} s"
    if isinstance(error, redis.ResponseError | redis.AuthenticationError):
        return "it refused a command"
    return "it cannot be reached"
