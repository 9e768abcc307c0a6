apiVersion: apps/v1
kind: Deployment
metadata:
  name: keel
spec:
  replicas: 3
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    spec:
      # Longer than KEEL_STOP_GRACE, so that a tool is not cut off while the runtime waits for it.
      terminationGracePeriodSeconds: 130
      automountServiceAccountToken: false
      # A service named keel would otherwise set variables that begin with KEEL_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        # Otherwise each start would open the store's files to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: keel}
      containers:
        - name: keel
          image: keel
          env:
            - {name: KEEL_STOP_GRACE, value: 2m}
            - {name: KEEL_PUBLIC_URL, value: "http://keel:8420"}
            - {name: KEEL_NATS, value: "nats://nats:4222"}
            - {name: KEEL_REPLICAS, value: "3"}
            - {name: KEEL_CREDS, value: /etc/keel/nats/worker.creds}
          envFrom:
            # KEEL_HTTP_TOKEN, and the keys of your models.
            - secretRef: {name: keel}
          ports:
            - {name: http, containerPort: 8420}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          resources:
            requests: {cpu: 500m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /srv/keel, readOnly: true}
            - {name: data, mountPath: /var/lib/keel}
            - {name: tmp, mountPath: /tmp}
            - {name: nats, mountPath: /etc/keel/nats, readOnly: true}
      volumes:
        - name: config
          configMap: {name: keel-config}
        - name: tmp
          emptyDir: {}
        - name: nats
          secret: {secretName: keel-nats, defaultMode: 0440}
        # It holds only the index of runs, which a new pod builds again.
        - name: data
          emptyDir: {}
