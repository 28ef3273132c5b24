global:
  scrape_interval: 15s
  evaluation_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  # One target: any gateway answers for the whole fleet, so scraping each would count it twice.
  - job_name: warmroute
    authorization:
      credentials_file: /etc/warmroute/api-key
    static_configs:
      - targets: ["warmroute-serve-svc:8000"]
