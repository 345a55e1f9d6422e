"""Reading a table's stream as Lambda's event source would."""

from typing import Any

from shardgate_core.keys import BUCKET_SORT_KEY, Item


class StreamReader:
    def __init__(self, session: Any, table_name: str, endpoint_url: str | None = None) -> None:
        table = session.client("dynamodb", endpoint_url=endpoint_url).describe_table(
            TableName=table_name
        )
        arn = table["Table"]["LatestStreamArn"]
        self._client = session.client("dynamodbstreams", endpoint_url=endpoint_url)
        self._iterators = [
            self._client.get_shard_iterator(
                StreamArn=arn, ShardId=shard["ShardId"], ShardIteratorType="TRIM_HORIZON"
            )["ShardIterator"]
            for shard in self._client.describe_stream(StreamArn=arn)["StreamDescription"]["Shards"]
        ]

    def read(self) -> list[Item]:
        """The records of buckets that have appeared since the last read."""
        records: list[Item] = []
        for position in range(len(self._iterators)):
            while True:
                page = self._client.get_records(ShardIterator=self._iterators[position], Limit=1000)
                self._iterators[position] = page["NextShardIterator"]
                records += page["Records"]
                if not page["Records"]:  # a short page may only have reached its size limit
                    break
        return [r for r in records if r["dynamodb"]["Keys"]["SK"]["S"] == BUCKET_SORT_KEY]
