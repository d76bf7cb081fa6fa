"""The path of a request, from the bytes that a client sent to the bytes that go out. `state.py` has the theory."""
