{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "leaveout.name" . }}
  labels: {{- include "leaveout.labels" (list . "server") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "leaveout.selector" (list . "server") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- /* A rule with an empty `from` would admit everybody. */}}
    {{- with .Values.networkPolicy.callers }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: 50051}]
    {{- end }}
    {{- with .Values.networkPolicy.scrapers }}
    - from: {{- toYaml . | nindent 8 }}
      ports: [{port: 9464}]
    {{- end }}
    {{- if .Values.distributed.enabled }}
    # NCCL and gloo choose their own ports.
    - from:
        - podSelector:
            matchLabels: {{- include "leaveout.selector" (list . "server") | nindent 14 }}
    {{- end }}
{{- if not .Values.redis.url }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "leaveout.name" . }}-redis
  labels: {{- include "leaveout.labels" (list . "redis") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "leaveout.selector" (list . "redis") | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "leaveout.selector" (list . "server") | nindent 14 }}
      ports: [{port: 6379}]
{{- end }}
{{- end }}
