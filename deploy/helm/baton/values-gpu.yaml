# One GPU for each worker: helm install baton deploy/helm/baton -f deploy/helm/baton/values-gpu.yaml
image:
  tag: cuda

workers:
  gpu: {count: 1}
  resources:
    limits: {cpu: 4, memory: 32Gi}
  sharedMemory: 8Gi
  # A new pod would wait for ever if no GPU were spare, so one old pod of each pool drains and goes first.
  # Where that would leave no worker, the chart keeps the old pods: see `allowUpgradeOutage` in values.yaml.
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

  # So that a new pod need not download or hash the model, or compile and time the kernels.
  # cacheClaim: baton-cache

  # For InfiniBand or RoCE. KV then goes over UCX.
  # rdma: {count: 1, resource: rdma/hca}
