"""The two limiters behind one interface. The peer is used through its public API alone."""

import os
import uuid

import zae_limiter as zae

import shardgate

REGION = "us-east-1"
RESOURCE = "llm"


class Shardgate:
    name = "shardgate"
    package = "shardgate"
    refusal = shardgate.RateLimitExceeded
    Limit = shardgate.Limit

    def __init__(self, url):
        self.url, self.table, self._clients = url, f"bench-{uuid.uuid4().hex[:12]}", []

    async def create(self, limits):
        self._admin = shardgate.Admin(self.table, endpoint_url=self.url)
        self._admin.create_table()
        self._admin.set_limits(limits, resource=RESOURCE)

    async def add_entity(self, entity, parent=None):
        self._admin.create_entity(entity, parent, cascade=bool(parent))

    def add_budget(self, entity, limit):
        self._admin.set_limits([limit], entity, shardgate.ALL_RESOURCES)

    async def client(self, **options):
        self._clients.append(
            shardgate.AsyncRateLimiter(self.table, endpoint_url=self.url, **options)
        )
        await self._clients[-1].peek("warm-up", RESOURCE)
        return self._clients[-1]

    def blocking_client(self, **options):
        return shardgate.RateLimiter(self.table, endpoint_url=self.url, **options)

    async def adjust(self, lease, amounts):
        await lease.adjust(amounts)

    def aggregate(self, records, context):
        from shardgate_aggregator.handler import lambda_handler

        os.environ["SHARDGATE_TABLE"] = self.table
        assert not lambda_handler({"Records": records}, context)["batchItemFailures"]

    async def close(self):
        for client in self._clients:
            await client.close()


class Peer(Shardgate):
    name = "zae-limiter"
    package = "zae_limiter"
    refusal = zae.RateLimitExceeded
    Limit = zae.Limit

    async def create(self, limits):
        # Its own deployment does not work on the emulator.
        self._clients.append(zae.Repository(self.table, REGION, self.url))
        await self._clients[-1].create_table()
        self._admin = await self.client()
        await self._admin.set_resource_defaults(RESOURCE, limits)

    async def add_entity(self, entity, parent=None):
        await self._admin.create_entity(entity, parent_id=parent, cascade=bool(parent))

    async def client(self):
        self._clients.append(await zae.Repository.open(**self._connection()))
        return zae.RateLimiter(repository=self._clients[-1])

    def blocking_client(self):
        return zae.SyncRateLimiter(repository=zae.SyncRepository.open(**self._connection()))

    async def adjust(self, lease, amounts):
        await lease.adjust(**amounts)

    def aggregate(self, records, context):
        os.environ["TABLE_NAME"] = self.table  # read once, so only one table can be aggregated
        from zae_limiter_aggregator.handler import handler

        handler({"Records": records}, context)

    def _connection(self):
        return {"stack": self.table, "region": REGION, "endpoint_url": self.url}
