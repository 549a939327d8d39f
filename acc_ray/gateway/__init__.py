"""HTTP. Each protocol is a view of the client, as one caller may use it."""
