apiVersion: v1
kind: Service
metadata:
  name: keel
spec:
  ports:
    - name: http
      port: 8420
      targetPort: http
