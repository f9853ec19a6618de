# Train on an NVIDIA GPU. The site then refuses to run without it.
# To share each batch between several, list them all in device_ids.
services:
  site:
    image: localhost/crossmix-site:cuda
    build: {target: site-cuda}
    # NCCL passes data between GPUs through /dev/shm, and Docker's default of 64 MB is too small.
    shm_size: 2gb
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, device_ids: ["${GPU:-0}"], capabilities: [gpu]}
