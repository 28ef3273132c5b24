apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: warmroute-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
