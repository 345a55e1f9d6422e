import json
from pathlib import Path


def load(world, name):
    for line in Path(__file__).with_name(name).read_text().splitlines():
        world.dynamodb.put_item(TableName=world.table, Item=json.loads(line))
    world.clock.set("2035-01-08T13:00Z")  # when each was dumped
    return world
