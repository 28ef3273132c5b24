# Sets tenants_file to tenants.yaml of the secret warmroute-tenants. Any pod may build the
# application or run a gateway, so all have it. With a subPath, edits would never reach them.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/-
        value: &volume {name: tenants, secret: {secretName: warmroute-tenants}}
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/volumeMounts/-
        value: &mount {name: tenants, mountPath: /etc/warmroute, readOnly: true}
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/containers/0/env/-
        value: &variable {name: WARMROUTE_TENANTS_FILE, value: /etc/warmroute/tenants.yaml}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/-
        value: *volume
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/volumeMounts/-
        value: *mount
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/env/-
        value: *variable
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/volumes/-
        value: *volume
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/volumeMounts/-
        value: *mount
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/containers/0/env/-
        value: *variable
