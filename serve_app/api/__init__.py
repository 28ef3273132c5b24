"""The APIs' wire types, and their translations to requests and from events."""
