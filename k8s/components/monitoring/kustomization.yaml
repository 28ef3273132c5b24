# A small Prometheus. If you run one already, give it these two files' contents instead.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - deployment.yaml
configMapGenerator:
  - name: warmroute-prometheus
    files: [prometheus.yml, alerts.yml]
