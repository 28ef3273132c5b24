"""The fault-injection drill: mixed traffic while replicas are killed, added and removed."""
