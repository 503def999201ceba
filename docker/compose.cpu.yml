# Overrides docker-compose.yml for a host with no GPU.
services:
  yolod:
    build:
      args: { DEVICE: cpu }
    image: yolod:cpu
    deploy: !reset null
