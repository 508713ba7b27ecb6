"""The blocks that models are composed from. They run inside `shard_map`, on one device's share."""
