# An overlay adds serveConfigV2, the image and the engines' resources.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: warmroute
spec:
  excludeHeadPodFromServeSvc: true
  rayClusterDeletionDelaySeconds: 660 # after an upgrade, for the old cluster's streams to end
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true # a replica that has no room gets a new pod
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 60
      securityContext: &confined
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}

    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0", dashboard-host: 0.0.0.0}
      template:
        metadata: &metadata
          labels: {warmroute/role: ray}
        spec:
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          terminationGracePeriodSeconds: 660 # a gateway drains for 600 s at most
          volumes: &volumes
            - name: cache
              emptyDir: {}
            - name: shared-mem
              emptyDir: {medium: Memory}
          containers:
            - name: ray
              image: warmroute
              securityContext: *confined
              envFrom: &environment
                - configMapRef: {name: warmroute-environment}
              env: &secrets
                - name: WARMROUTE_API_KEY
                  valueFrom:
                    secretKeyRef: {name: warmroute, key: api-key}
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: warmroute, key: hf-token, optional: true}
              volumeMounts: &mounts
                - {name: cache, mountPath: /cache}
                - {name: shared-mem, mountPath: /dev/shm}
              ports:
                - {name: serve, containerPort: 8000}
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              resources:
                requests: {cpu: "1", memory: 6Gi}
                limits: {memory: 6Gi}
              startupProbe:
                httpGet: &gcs-health {path: /api/gcs_healthz, port: 8265}
                periodSeconds: 5
                failureThreshold: 60
              readinessProbe: {httpGet: *gcs-health, periodSeconds: 5, timeoutSeconds: 5}
              livenessProbe: {httpGet: *gcs-health, timeoutSeconds: 5, failureThreshold: 12}

    workerGroupSpecs:
      - groupName: engines
        minReplicas: 0
        maxReplicas: 64 # generous, since KubeRay passes no change of it to a live cluster
        rayStartParams: {}
        template:
          metadata: *metadata
          spec:
            securityContext: *user
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 660
            volumes: *volumes
            containers:
              - name: ray
                image: warmroute
                securityContext: *confined
                envFrom: *environment
                env: *secrets
                volumeMounts: *mounts
                ports: &http
                  - {name: serve, containerPort: 8000}
                startupProbe: &started
                  httpGet: &node-health {path: /api/local_raylet_healthz, port: 52365}
                  periodSeconds: 5
                  failureThreshold: 60
                # The node's proxy, which fails this while it drains.
                readinessProbe: &routable
                  httpGet: {path: /-/healthz, port: 8000}
                  periodSeconds: 2
                  timeoutSeconds: 5
                livenessProbe: &alive
                  httpGet: *node-health
                  timeoutSeconds: 5
                  failureThreshold: 60 # it fails while the head is away

      # Gateways have pods of their own, so that they never keep an idle GPU from being given back.
      - groupName: gateways
        minReplicas: 2
        maxReplicas: 64 # at least twice max_gateways, for updates
        rayStartParams: {num-cpus: "0", resources: '"{\"gateway\": 1}"'}
        template:
          metadata: *metadata
          spec:
            securityContext: *user
            automountServiceAccountToken: false
            terminationGracePeriodSeconds: 660
            volumes: *volumes
            containers:
              - name: ray
                image: warmroute
                securityContext: *confined
                envFrom: *environment
                env: *secrets
                volumeMounts: *mounts
                ports: *http
                resources:
                  requests: {cpu: "2", memory: 4Gi}
                  limits: {memory: 4Gi}
                startupProbe: *started
                readinessProbe: *routable
                livenessProbe: *alive
