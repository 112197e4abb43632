"""The gRPC protocol. `make proto` regenerates the `_pb2` files from baton.proto."""
