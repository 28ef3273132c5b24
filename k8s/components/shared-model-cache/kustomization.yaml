# Engines share one download of the model. It needs a storage class with ReadWriteMany.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/-
        value: {name: models, persistentVolumeClaim: {claimName: warmroute-models}}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/volumeMounts/-
        value: {name: models, mountPath: /cache/huggingface}
