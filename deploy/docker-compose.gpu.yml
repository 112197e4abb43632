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
  # CUDA IPC, by which KV goes from GPU to GPU, needs one PID and one IPC namespace. NCCL also wants one /dev/shm.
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
    # NCCL knows a machine by its host name, and each container has its own. So it would take each for another machine,
    # and use sockets in place of NVLink. If several machines' containers form one cluster, give each machine its own id.
    NCCL_HOSTID: ${NCCL_HOSTID:-baton-compose}
    # It would pass these kinds of memory over an abstract socket, which does not reach another network namespace.
    # With a transport other than nccl you may set them to 1, which NVLink SHARP needs for a worker's all-reduces.
    NCCL_CUMEM_ENABLE: ${NCCL_CUMEM_ENABLE:-0}
    NCCL_CUMEM_HOST_ENABLE: ${NCCL_CUMEM_HOST_ENABLE:-0}
    CUDA_VISIBLE_DEVICES:
    UCX_TLS:
    UCX_NET_DEVICES:
    UCX_LOG_LEVEL:
    NCCL_DEBUG:
    NCCL_P2P_LEVEL:
    NCCL_SOCKET_IFNAME:

services:
  check-env:
    image: *image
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
