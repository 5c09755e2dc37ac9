"""Engines in other processes: a client for each kind of server, and the router over them."""
