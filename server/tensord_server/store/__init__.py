"""Names, revisions, waits and expiry, and each call's effect on them. It knows no protobuf."""
