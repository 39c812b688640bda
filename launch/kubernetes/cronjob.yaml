# Trains every Sunday night. docs/launching.md has the ConfigMap and the Secret.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: loratrain
spec:
  schedule: "0 2 * * 0"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      backoffLimit: 3
      podReplacementPolicy: Failed  # not before the old pod has saved and gone
      podFailurePolicy:
        rules:
          - {action: FailJob, onExitCodes: {operator: In, values: [2]}}  # bad input
          - {action: Ignore, onExitCodes: {operator: In, values: [75]}}  # saved and stopped
          - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
      template:
        spec:
          restartPolicy: Never  # a new pod takes its place, and resumes from the volume
          terminationGracePeriodSeconds: 600  # for a pass and the emergency save
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: train
              image: loratrain:0.1.0  # yours, from launch/Dockerfile
              command: [loratrain, launch]
              args:
                - --config=/config/train.yaml
                - --device=cuda  # so that a pod which can't use its GPU fails, and does not train on the CPU
                - --output-dir=/data/runs/$(JOB_NAME)
              env:
                - name: JOB_NAME  # another for each scheduled run, and the same for all its pods
                  valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
                - {name: HF_HOME, value: /data/huggingface}
                - {name: LORATRAIN_CACHE, value: /data/cache}
              envFrom:
                - secretRef: {name: loratrain, optional: true}
              resources:
                requests: {cpu: "4", memory: 32Gi}
                limits: {memory: 32Gi, nvidia.com/gpu: 1}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: data, mountPath: /data}
                - {name: config, mountPath: /config, readOnly: true}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - {name: data, persistentVolumeClaim: {claimName: loratrain}}
            - {name: config, configMap: {name: loratrain}}
            - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
