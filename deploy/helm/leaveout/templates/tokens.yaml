{{- if not .Values.tokens.existingSecret }}
{{- $name := include "leaveout.tokenSecret" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "leaveout.labels" (list . "server") | nindent 4 }}
data:
  token: {{ include "leaveout.kept" (list . $name "token") }}
  read-token: {{ include "leaveout.kept" (list . $name "read-token") }}
{{- end }}
