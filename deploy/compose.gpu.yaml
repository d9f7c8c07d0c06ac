# Laid over compose.yaml, this gives the server one NVIDIA GPU.
services:
  server:
    image: leaveout:0.1.0
    build:
      args:
        DEVICE: cuda
        CUDA: ${TORCH_CUDA:-}
    environment:
      LEAVEOUT_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
