{{- $name := include "leaveout.name" . }}
{{- $labels := merge (include "leaveout.labels" (list . "metrics") | fromYaml) (.Values.monitoring.labels | default dict) }}
{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "leaveout.selector" (list . "metrics") | nindent 6 }}
  endpoints:
    - port: metrics
      interval: 30s
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ $name }}}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  {{- $release := printf "job=%q, namespace=%q" $name .Release.Namespace }}
  {{- .Files.Get "files/alerts.yaml" | replace `job="leaveout"` $release | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels:
    {{- include "leaveout.labels" (list . "metrics") | nindent 4 }}
    grafana_dashboard: "1"
data:
  leaveout.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
