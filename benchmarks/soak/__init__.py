"""The soak test: sustained overload and misbehaving clients, against a server on loopback."""
