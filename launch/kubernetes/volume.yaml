# Data, caches and run folders. A single node can do with ReadWriteOnce.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: loratrain
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
