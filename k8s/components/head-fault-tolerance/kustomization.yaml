# Ray keeps its state in Redis, so that the workers go on serving while the head is replaced.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - redis.yaml
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/gcsFaultToleranceOptions
        value:
          redisAddress: warmroute-redis:6379
          redisPassword:
            valueFrom:
              secretKeyRef: {name: warmroute, key: redis-password}
