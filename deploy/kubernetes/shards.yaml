# The shards: one set with copies, which `kubectl scale` and `kubectl rollout restart` may change
# under a running job. Keep at least three, so that any two are a majority.
apiVersion: v1
kind: ConfigMap
metadata:
  name: psd
data:
  # The Service. Any shard tells a worker of the others.
  PSD_PS: psd:50000
  PSD_SECRET_FILE: /etc/psd/secret
---
apiVersion: v1
kind: Service
metadata:
  name: psd
spec:
  clusterIP: None
  # A pod's name resolves as soon as it has an address, and a late probe never takes it away.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: psd, app.kubernetes.io/component: shard}
  ports:
    - {name: psd, port: 50000}
    - {name: metrics, port: 9500}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: psd
spec:
  replicas: 3
  serviceName: psd
  # No pod is ready before three have met. An update still takes one pod at a time.
  podManagementPolicy: Parallel
  selector:
    matchLabels: &labels {app.kubernetes.io/name: psd, app.kubernetes.io/component: shard}
  template:
    metadata:
      labels: *labels
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9500"}
    spec:
      # The most that handing over its parts, or a last checkpoint, may take.
      terminationGracePeriodSeconds: 600
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532 # opens the volume and the secret to that user
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      # Shards on one node would be lost together, and share its link.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          labelSelector: {matchLabels: *labels}
      containers:
        - name: psd
          image: psd
          envFrom:
            - configMapRef: {name: psd}
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - {name: PSD_LISTEN, value: "$(POD).psd:50000"}
            # The first founds the set, but only if all three answer and no set asks for them.
            # So after a restart it joins as the others do.
            - {name: PSD_JOIN, value: "psd-0.psd:50000,psd-1.psd:50000,psd-2.psd:50000"}
            - {name: PSD_COPIES, value: "2"}
            - {name: PSD_CHECKPOINT_DIR, value: /var/lib/psd}
            - {name: PSD_METRICS, value: ":9500"}
          ports:
            - {name: psd, containerPort: 50000}
            - {name: metrics, containerPort: 9500}
          # /healthz waits for no job and no other shard. psd first checks all its checkpoints.
          startupProbe:
            httpGet: &healthz {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 300
          # Ready means that the set could lose a pod now. Updates and evictions wait for that.
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
            periodSeconds: 2
            failureThreshold: 1
          # The others take over long before this has run out of patience.
          livenessProbe:
            httpGet: *healthz
            timeoutSeconds: 5
            periodSeconds: 10
            failureThreshold: 12
          # psd refuses a job that needs over 90% of the limit.
          resources:
            requests: {cpu: "1", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: checkpoints, mountPath: /var/lib/psd}
            - {name: secret, mountPath: /etc/psd, readOnly: true}
      volumes:
        - name: secret
          secret: {secretName: psd, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: checkpoints
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 32Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: psd
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: psd, app.kubernetes.io/component: shard}
