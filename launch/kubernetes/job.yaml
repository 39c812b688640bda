# One run on two nodes. For more, change completions, parallelism and --nodes together.
apiVersion: v1
kind: Service
metadata:
  name: loratrain-nodes
spec:
  clusterIP: None  # gives each pod a name
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: loratrain-nodes}
---
# The ranks talk without authentication, so only they may reach each other.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: loratrain-nodes
spec:
  podSelector: {matchLabels: {batch.kubernetes.io/job-name: loratrain-nodes}}
  ingress:
    - from: [{podSelector: {matchLabels: {batch.kubernetes.io/job-name: loratrain-nodes}}}]
---
apiVersion: batch/v1
kind: Job
metadata:
  name: loratrain-nodes
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 8  # a crash on one node costs a try on each
  podReplacementPolicy: Failed  # not before the old pod has saved and gone
  podFailurePolicy:
    rules:
      - {action: FailJob, onExitCodes: {operator: In, values: [2]}}  # bad input
      - {action: Ignore, onExitCodes: {operator: In, values: [75]}}  # saved and stopped
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
  template:
    spec:
      subdomain: loratrain-nodes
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
            - --nodes=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master=$(JOB_NAME)-0.loratrain-nodes:29500
          env:
            - name: JOB_NAME
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            - {name: HF_HOME, value: /data/huggingface}
            - {name: LORATRAIN_CACHE, value: /data/cache}
          envFrom:
            - secretRef: {name: loratrain, optional: true}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {memory: 32Gi, nvidia.com/gpu: 4}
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
