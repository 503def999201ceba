"""The boundary between request handling and the inference engine."""
