# For run_dir, prompts, the model cache and the trainer's checkpoints. It needs flock, fsync and atomic rename.
# `kubectl delete -f` on this folder deletes the claim, and with most storage classes the run too.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rollouts
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 500Gi}
