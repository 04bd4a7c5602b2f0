# docker compose -f compose.yaml -f compose.gpu.yaml up
# Replicas of a service would all get the same GPU, so here one container supervises a worker on each.

services:
  generate:
    command: [up, "--reference=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"]
    deploy: &gpus
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  reference:
    profiles: [cpu-reference]

  split:
    profiles: [split]
    deploy: *gpus
