"""The KV store: cached blocks as objects in a folder or a bucket, which outlive the replicas."""
