"""The routes. Those that run the model are thin adapters over `EngineClient.detect`."""
