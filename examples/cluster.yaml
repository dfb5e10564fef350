# For the front and for its members, which each read the top level and their own section.
port: 8000
disagg_cluster:
  cluster_uri: http://localhost:8000 # members register here
kv_cache_config:
  max_tokens: 16384
  tokens_per_block: 16
context_servers:
  router: {type: kv_cache_aware}
generation_servers:
  router: {type: load_balancing}
  max_batch_size: 64
