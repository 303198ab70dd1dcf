"""Training a mixture: survey the data, grow a tree, shard, fit every node, and prune."""
