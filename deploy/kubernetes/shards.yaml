# The shards. Their number stands in three places here: PSD_PS, SHARDS and replicas.
apiVersion: v1
kind: ConfigMap
metadata:
  name: psd
data:
  PSD_PS: psd-0.psd:50000,psd-1.psd:50000
  SHARDS: "2"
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
  replicas: 2
  serviceName: psd
  podManagementPolicy: Parallel
  selector:
    matchLabels: &labels {app.kubernetes.io/name: psd, app.kubernetes.io/component: shard}
  template:
    metadata:
      labels: *labels
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9500"}
    spec:
      # The most that a last checkpoint may take.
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
      # A job is as fast as the busiest link, so shards should not share one.
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *labels}
      containers:
        - name: psd
          image: psd
          envFrom:
            - configMapRef: {name: psd}
          env:
            - name: ORDINAL
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - {name: PSD_SHARD, value: $(ORDINAL)/$(SHARDS)}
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
          readinessProbe:
            httpGet: *healthz
            timeoutSeconds: 5
          # A restart rolls the whole job back, so this one has two minutes of patience.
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
          requests: {storage: 16Gi}
