"""The provider-neutral view of a request and its reply, and the small tools that every layer uses."""
