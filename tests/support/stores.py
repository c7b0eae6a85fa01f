"""A real Redis and a real PostgreSQL, and the `stores:` section that leads to them.

with StoreServers() as servers:  # share it across a module
    section = servers.fresh()  # for exeat.yaml; `servers.config` is the same as a StoresConfig
    servers.redis.kill(); servers.redis.start()  # also save() and flush()
    servers.postgres.kill(); servers.postgres.start()
"""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from broker.stores.config import StoresConfig
from tests.support.ca import Ca
from tests.support.postgres import PostgresServer
from tests.support.redis import PASSWORD, RedisServer

POSTGRES_PASSWORD = "the-password-of-postgres"


class StoreServers:
    def __init__(self, fsync=False):
        self._fsync = fsync
        self._databases = 0

    def __enter__(self):
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stores-")))
            (self.folder / "redis").write_text(PASSWORD)
            (self.folder / "postgres").write_text(POSTGRES_PASSWORD)
            self.ca = Ca(self.folder)
            self.redis = stack.enter_context(RedisServer())
            self.postgres = stack.enter_context(PostgresServer(self.ca, "db.test", self._fsync))
            self.postgres.sql(f"create role exeat login password '{POSTGRES_PASSWORD}'")
            self.fresh()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def fresh(self):
        """Both running, with an empty Redis and a new database. Returns `section`."""
        self.redis.start()
        self.postgres.start()
        self.redis.flush()
        self._databases += 1
        self.database = f"exeat{self._databases}"
        self.postgres.sql(f"create database {self.database} owner exeat")
        return self.section

    def empty(self):
        """As `fresh`, and quicker, for when nothing is connected to the database any more."""
        self.redis.start()
        self.postgres.start()
        self.redis.flush()
        self.sql("drop schema public cascade", "create schema public authorization exeat")

    @property
    def section(self):
        return {
            "redis": {"url": self.redis.url, "password": f"file:{self.folder}/redis"},
            "postgres": {
                "url": f"postgresql://exeat@127.0.0.1:{self.postgres.port}/{self.database}",
                "password": f"file:{self.folder}/postgres",
                "ca_file": str(self.ca.file),
            },
        }

    @property
    def config(self):
        return StoresConfig.model_validate(self.section)

    def sql(self, *statements):
        return self.postgres.sql(*statements, database=self.database)
