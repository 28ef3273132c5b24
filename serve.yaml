# `make serve` runs this file. docs/configuration.md lists every setting.
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: warmroute
    import_path: serve_app:build_app
    args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      min_replicas: 2
      max_replicas: 3
