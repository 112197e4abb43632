# Docker's DNS gives one address for each replica. The final dot keeps the host's search domains out of the lookup.
global:
  scrape_interval: 5s

scrape_configs:
  - job_name: baton-proxy
    scheme: http  # the service makes this https when the proxy has a certificate
    tls_config: {insecure_skip_verify: true}  # which is for its public name, not for a container's address
    authorization: {credentials_file: admin-key}
    dns_sd_configs:
      - {names: [proxy.], type: A, port: 8000, refresh_interval: 5s}
    relabel_configs:
      - {target_label: baton_cluster, replacement: compose}

  - job_name: baton-worker
    authorization: {credentials_file: admin-key}
    dns_sd_configs:
      - {names: [workers.], type: A, port: 9000, refresh_interval: 5s}
    relabel_configs:
      - {target_label: baton_cluster, replacement: compose}
