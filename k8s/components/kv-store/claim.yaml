apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: warmroute-kv-store
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 120Gi} # keep it above kv_store_gb, which writes may pass for a moment
