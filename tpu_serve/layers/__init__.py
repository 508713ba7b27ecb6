"""The modules that models are composed from. They run inside `shard_map`, so each sees one device's shard."""
