apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
components:
  - ../../components/monitoring
  # - ../../components/shared-model-cache
  # - ../../components/kv-store # or kv-store-s3
  # - ../../components/head-fault-tolerance
  # - ../../components/tenants
  # - ../../components/metrics-key
images:
  - name: warmroute
    newName: warmroute # your registry's
    newTag: cpu
patches:
  - path: model.yaml
  - path: engine-pods.yaml
    target: {kind: RayService}
