apiVersion: v1
kind: Service
metadata:
  name: {{ include "leaveout.name" . }}
  labels: {{- include "leaveout.labels" (list . "server") | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "leaveout.serving" . | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .Values.service.port }}, targetPort: grpc}
---
# Apart, so that a load balancer in front of gRPC does not publish the metrics.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "leaveout.name" . }}-metrics
  labels: {{- include "leaveout.labels" (list . "metrics") | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "leaveout.serving" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9464, targetPort: metrics}
