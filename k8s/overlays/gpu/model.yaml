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
          model: Qwen/Qwen3-8B
          device: cuda # named, since the cluster may have no GPU pod when this is read
          max_model_len: 32768
          min_replicas: 1
          max_replicas: 4
          min_gateways: 2
          max_gateways: 4
          queue_timeout_s: 600 # a new pod has to start, and to fetch 16 GB
          scale_down_delay_s: 300
          # kv_store: /kv-store/blocks # with the kv-store component
        deployments:
          - name: Engine
            ray_actor_options: {num_cpus: 4, num_gpus: 1} # a whole pod
          - name: Gateway
            ray_actor_options: {num_cpus: 0, resources: {gateway: 1}}
