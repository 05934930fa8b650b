# serve run examples/ray-serve.yaml
# To listen beyond loopback, change the host and set TAUT_API_KEY.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: taut
    import_path: taut.ray_serve:build
    route_prefix: /
    args:
      model: /models/smol  # A folder that every node has, or a name on the Hugging Face Hub.
      replicas: 2
      threads: 1  # Each replica reserves this many CPUs.
      cache_memory: 2GB
