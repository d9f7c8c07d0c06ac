{{- $replicated := include "leaveout.replicated" . -}}
{{- $distributed := .Values.distributed -}}

{{- if and $distributed.enabled $replicated -}}
{{- fail "a distributed group is one server: leave replicas at 1 and autoscaling off, and set distributed.nodes" -}}
{{- end -}}

{{- if and $distributed.enabled (not .Values.networkPolicy.enabled) -}}
{{- fail "ranks do not authenticate each other, so distributed.enabled needs networkPolicy.enabled" -}}
{{- end -}}

{{- if or $replicated (and $distributed.enabled (gt (int $distributed.nodes) 1)) -}}
{{- $claim := dict -}}
{{- with .Values.store.existingClaim -}}
{{- $claim = lookup "v1" "PersistentVolumeClaim" $.Release.Namespace . -}}
{{- end -}}
{{- if not (has "ReadWriteMany" (dig "spec" "accessModes" (list .Values.store.accessMode) $claim)) -}}
{{- fail "several pods share the store, so its volume must be ReadWriteMany: set store.accessMode=ReadWriteMany with a store.storageClass that has it, or name such a store.existingClaim" -}}
{{- end -}}
{{- end -}}

{{- if and .Values.tls.clientCASecret (not .Values.tls.secret) -}}
{{- fail "tls.clientCASecret needs tls.secret, the server's own certificate" -}}
{{- end -}}

{{- if and .Values.redis.caSecret (not (hasPrefix "rediss://" .Values.redis.url)) -}}
{{- fail "redis.caSecret needs a redis.url that begins with rediss://" -}}
{{- end -}}

{{- if regexMatch "^[a-z]+://[^/@]*:[^/@]+@" .Values.redis.url -}}
{{- fail "a password in redis.url would show in the pod's spec: put it in redis.existingSecret" -}}
{{- end -}}

{{- if and .Values.monitoring.alerts (not .Values.monitoring.serviceMonitor) -}}
{{- fail "monitoring.alerts needs monitoring.serviceMonitor, whose labels the alerts select" -}}
{{- end -}}
