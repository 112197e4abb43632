"""One adapter for each public API, between its wire format and the proxy's own request and events."""
