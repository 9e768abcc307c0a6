apiVersion: v1
kind: Service
metadata:
  name: keel
spec:
  ports:
    - name: http
      port: 8420
      targetPort: http
  # A link from kctl console works only on the pod that made it. Nothing else needs this.
  sessionAffinity: ClientIP
