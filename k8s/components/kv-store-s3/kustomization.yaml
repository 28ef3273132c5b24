# Gives the engines, and no other pod, the AWS_ variables in the secret warmroute-kv-store.
# It needs `kv_store: s3://BUCKET/FOLDER` in model.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/envFrom/-
        value:
          secretRef: {name: warmroute-kv-store}
