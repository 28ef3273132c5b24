apiVersion: ray.io/v1
kind: RayService
metadata:
  name: warmroute
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: warmroute
        import_path: serve_app:build_app
        args:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          device: cpu
          cpu_threads: 2
          kv_cache_tokens: 131072
          min_replicas: 1
          max_replicas: 4
          min_gateways: 2
          max_gateways: 4
          queue_timeout_s: 300 # a new pod has to start
          # kv_store: /kv-store/blocks # with the kv-store component
        deployments:
          - name: Engine
            ray_actor_options: {num_cpus: 3} # a whole pod
          - name: Gateway
            ray_actor_options: {num_cpus: 0, resources: {gateway: 1}}
