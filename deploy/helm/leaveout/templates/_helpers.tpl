{{/* Short enough for the suffixes, and for a StatefulSet's revision label. */}}
{{- define "leaveout.name" -}}
{{- $name := ternary .Release.Name (printf "%s-leaveout" .Release.Name) (contains "leaveout" .Release.Name) -}}
{{- $name | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{/* These two take (list $ COMPONENT). */}}
{{- define "leaveout.selector" -}}
app.kubernetes.io/name: leaveout
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "leaveout.labels" -}}
{{ include "leaveout.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* The pods that answer calls. Of a distributed group, only the first does. */}}
{{- define "leaveout.serving" -}}
{{ include "leaveout.selector" (list . "server") }}
{{- if .Values.distributed.enabled }}
statefulset.kubernetes.io/pod-name: {{ include "leaveout.name" . }}-0
{{- end }}
{{- end -}}

{{- define "leaveout.replicated" -}}
{{- if or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) }}true{{ end -}}
{{- end -}}

{{- define "leaveout.image" -}}
{{- $tag := print .Chart.AppVersion (ternary "-cpu" "" (eq .Values.device "cpu")) -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default $tag }}
{{- end -}}

{{/* Pods are upgraded one by one. With a port for each image and shape, old and new ranks do not meet. */}}
{{- define "leaveout.rendezvousPort" -}}
{{- $group := list (include "leaveout.image" .) .Values.distributed.nodes .Values.distributed.ranksPerNode -}}
{{- add 20000 (mod (toJson $group | adler32sum | atoi) 9973) -}}
{{- end -}}

{{- define "leaveout.tokenSecret" -}}
{{- .Values.tokens.existingSecret | default (printf "%s-tokens" (include "leaveout.name" .)) -}}
{{- end -}}

{{/* Empty for an external Redis that has no password. */}}
{{- define "leaveout.redisSecret" -}}
{{- if .Values.redis.existingSecret }}{{ .Values.redis.existingSecret }}
{{- else if not .Values.redis.url }}{{ include "leaveout.name" . }}-redis
{{- end -}}
{{- end -}}

{{/* Takes (list $ SECRET KEY). Gives what the cluster holds, else a new random value, in base64. */}}
{{- define "leaveout.kept" -}}
{{- $secret := lookup "v1" "Secret" (first .).Release.Namespace (index . 1) -}}
{{- dig "data" (last .) (randAlphaNum 40 | b64enc) $secret | quote -}}
{{- end -}}

{{/* Takes the user's id. */}}
{{- define "leaveout.podSecurity" -}}
automountServiceAccountToken: false
# A Service named leaveout-redis or leaveout-metrics would otherwise set variables that begin with LEAVEOUT_.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: {{ . }}
  runAsGroup: {{ . }}
  fsGroup: {{ . }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{- define "leaveout.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}
