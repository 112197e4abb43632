"""HTTP plumbing: connections, authentication, routes and server-sent events."""
