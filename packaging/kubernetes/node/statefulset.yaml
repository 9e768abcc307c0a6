apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: keel
spec:
  # Each replica would have a store of its own. For more than one, use ../workers.
  replicas: 1
  serviceName: keel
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
      containers:
        - name: keel
          image: keel
          env:
            - {name: KEEL_STOP_GRACE, value: 2m}
            - {name: KEEL_PUBLIC_URL, value: "http://keel:8420"}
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
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /srv/keel, readOnly: true}
            - {name: data, mountPath: /var/lib/keel}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: keel-config}
        - name: tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
