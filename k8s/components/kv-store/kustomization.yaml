# One volume for the engines' KV store. It needs a storage class with ReadWriteMany, and
# `kv_store: /kv-store/blocks` in model.yaml, whose Serve config is one string to kustomize.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - claim.yaml
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/-
        value: {name: kv-store, persistentVolumeClaim: {claimName: warmroute-kv-store}}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/volumeMounts/-
        value: {name: kv-store, mountPath: /kv-store}
      # Or each new pod would wait while the kubelet opens every object to the pod's group.
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/securityContext/fsGroupChangePolicy
        value: OnRootMismatch
