{{- if .Values.distributed.enabled }}
{{- $name := include "leaveout.name" . }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "leaveout.labels" (list . "server") | nindent 4 }}
spec:
  serviceName: {{ $name }}-ranks
  replicas: {{ mul .Values.replicas .Values.distributed.nodes }}
  # The first pod is not ready until the others have joined it.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "leaveout.selector" (list . "server") | nindent 6 }}
  template: {{- include "leaveout.pod" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-ranks
  labels: {{- include "leaveout.labels" (list . "ranks") | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "leaveout.selector" (list . "server") | nindent 4 }}
  ports:
    - {name: rendezvous, port: {{ include "leaveout.rendezvousPort" . }}}
{{- end }}
