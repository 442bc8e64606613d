"""The `classify` command: decoding and labeling every shard of a store that is out of date."""
