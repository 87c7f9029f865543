"""The front: a process on `serve`'s HTTP and gRPC ports that relays calls to Triton's private sockets.

It does what neither Triton nor a model can. docs/architecture.md gives the reasons.
"""
