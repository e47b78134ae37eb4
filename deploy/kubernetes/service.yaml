# Trainers in the namespace connect to http://rollouts:8080.
apiVersion: v1
kind: Service
metadata:
  name: rollouts
spec:
  selector: {app.kubernetes.io/name: rollouts, app.kubernetes.io/component: service}
  ports:
    - {name: http, port: 8080, targetPort: rollouts}
