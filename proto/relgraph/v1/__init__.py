"""The gRPC API: its generated stubs, and the constraints that both the clients and the server enforce."""
