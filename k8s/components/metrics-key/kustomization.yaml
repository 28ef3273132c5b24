# Prometheus scrapes with the secret's metrics-key, which can do nothing else, and no longer holds
# the API key. List it after monitoring.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
        value: &key
          name: WARMROUTE_METRICS_KEY
          valueFrom:
            secretKeyRef: {name: warmroute, key: metrics-key}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
        value: *key
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/env/-
        value: *key
  - target: {kind: Deployment, name: warmroute-prometheus}
    patch: |
      - op: test
        path: /spec/template/spec/volumes/1/name
        value: key
      - op: replace
        path: /spec/template/spec/volumes/1/secret/items/0/key
        value: metrics-key
