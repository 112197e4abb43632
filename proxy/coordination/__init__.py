"""What a proxy's HTTP servers share: bookings, limits, metrics and the view of the workers.

A server knows only interface.py. With one process it calls its `Session` directly, and with several over a `Link`.
"""
