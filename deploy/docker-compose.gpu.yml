# One GPU for each worker. It needs the NVIDIA Container Toolkit.
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --scale prefill=2 --scale decode=6

x-worker: &worker
  image: &image ${IMAGE:-baton:cuda}
  # Every replica sees every GPU, so that it can copy to its peers'. It computes on the one whose lock it wins.
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}
  volumes:
    - gpu-locks:/gpu-locks
  # Without one PID namespace, UCX cannot use CUDA IPC and goes over TCP. NCCL also wants one /dev/shm.
  pid: host
  ipc: host
  ulimits:
    memlock: -1  # for pinned and registered memory
    stack: 67108864
  cpus: ${WORKER_CPUS:-4}
  mem_limit: ${WORKER_MEMORY:-32g}
  environment:
    BATON_DEVICE: cuda
    BATON_GPU_LOCKS: /gpu-locks
    CUDA_VISIBLE_DEVICES:
    UCX_TLS:
    UCX_NET_DEVICES:
    UCX_LOG_LEVEL:
    NCCL_DEBUG:
    NCCL_P2P_LEVEL:
    NCCL_SOCKET_IFNAME:

services:
  proxy:
    image: *image
    build:
      args:
        DEVICE: cuda
  prefill: *worker
  decode: *worker
  unified: *worker

volumes:
  gpu-locks:
    name: baton-gpu-locks  # not the project's own, so that two clusters on a machine keep off each other's GPUs
