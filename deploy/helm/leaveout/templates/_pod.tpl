{{- define "leaveout.env" -}}
{{- $redis := .Values.redis.url | default (printf "redis://%s-redis:6379/0" (include "leaveout.name" .)) -}}
{{- if .Values.redis.caSecret -}}
{{- $redis = printf "%s%sssl_ca_certs=/etc/leaveout/redis-ca/ca.crt" $redis (ternary "&" "?" (contains "?" $redis)) -}}
{{- end -}}
- {name: LEAVEOUT_LISTEN, value: "0.0.0.0:50051"}
- {name: LEAVEOUT_HEALTH, value: "0.0.0.0:50052"}
- {name: LEAVEOUT_METRICS, value: "0.0.0.0:9464"}
- {name: LEAVEOUT_STORE, value: /var/lib/leaveout/store}
- {name: LEAVEOUT_CACHE_DIR, value: /var/tmp/cache}
- {name: LEAVEOUT_DEVICE, value: {{ .Values.device }}}
- {name: LEAVEOUT_REDIS, value: {{ quote $redis }}}
{{- with include "leaveout.redisSecret" . }}
- name: LEAVEOUT_REDIS_PASSWORD
  valueFrom:
    secretKeyRef: {name: {{ quote . }}, key: password}
{{- end }}
- name: LEAVEOUT_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ include "leaveout.tokenSecret" . | quote }}, key: token}
- name: LEAVEOUT_READ_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ include "leaveout.tokenSecret" . | quote }}, key: read-token, optional: true}
{{- if .Values.tls.secret }}
- {name: LEAVEOUT_TLS_CERT, value: /etc/leaveout/tls/tls.crt}
- {name: LEAVEOUT_TLS_KEY, value: /etc/leaveout/tls/tls.key}
{{- end }}
{{- if .Values.tls.clientCASecret }}
- {name: LEAVEOUT_TLS_CLIENT_CA, value: /etc/leaveout/client-ca/ca.crt}
{{- end }}
{{- range $option, $value := .Values.server }}
{{- if not (kindIs "invalid" $value) }}
- {name: LEAVEOUT_{{ snakecase $option | upper }}, value: {{ quote $value }}}
{{- end }}
{{- end }}
{{- if .Values.distributed.enabled }}
- name: POD_INDEX
  valueFrom:
    fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
# torchrun would kill a draining rank after 30 seconds.
- {name: TORCH_ELASTIC_SHUTDOWN_TIMEOUT, value: {{ add .Values.server.drainSeconds 5 | quote }}}
{{- end }}
{{- with .Values.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "leaveout.probe" -}}
{{- if .Values.distributed.enabled -}}
# The pods share a template, but only the first has a server to ask.
exec:
  command: [sh, -c, '[ "$POD_INDEX" != 0 ] || exec leaveout-probe']
{{- else -}}
grpc: {port: 50052}
{{- end }}
timeoutSeconds: 5
{{- end -}}

{{- define "leaveout.pod" -}}
{{- $name := include "leaveout.name" . -}}
{{- $distributed := .Values.distributed -}}
{{- $gpu := eq .Values.device "cuda" -}}
{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- if $gpu -}}
{{- $count := ternary $distributed.ranksPerNode 1 $distributed.enabled -}}
{{- $resources = merge $resources (dict "limits" (dict .Values.gpuResource $count)) -}}
{{- end -}}
{{- /* A pod that uses disk which it has not requested is the first to be evicted. */ -}}
{{- with .Values.server.cacheSize -}}
{{- $resources = merge $resources (dict "requests" (dict "ephemeral-storage" (printf "%dGi" (add1 (ceil . | int))))) -}}
{{- end -}}
{{- $secrets := dict "tls" .Values.tls.secret "client-ca" .Values.tls.clientCASecret "redis-ca" .Values.redis.caSecret -}}
metadata:
  labels: {{- include "leaveout.labels" (list . "server") | nindent 4 }}
  {{- with .Values.podAnnotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- include "leaveout.podSecurity" 10001 | nindent 2 }}
  terminationGracePeriodSeconds: {{ add .Values.preStopSeconds .Values.server.drainSeconds 10 }}
  {{- with .Values.image.pullSecrets }}
  imagePullSecrets: {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- range $field := list "runtimeClassName" "nodeSelector" "affinity" }}
  {{- with get $.Values $field }}
  {{ $field }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- if or $gpu .Values.tolerations }}
  tolerations:
    {{- if $gpu }}
    - {key: {{ .Values.gpuResource }}, operator: Exists, effect: NoSchedule}
    {{- end }}
    {{- with .Values.tolerations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- end }}
  {{- if include "leaveout.replicated" . }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "leaveout.selector" (list . "server") | nindent 10 }}
  {{- end }}
  containers:
    - name: server
      image: {{ include "leaveout.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      {{- if $distributed.enabled }}
      command:
        - torchrun
        - --nnodes={{ $distributed.nodes }}
        - --node-rank=$(POD_INDEX)
        - --nproc-per-node={{ $distributed.ranksPerNode }}
        - --master-addr={{ $name }}-0.{{ $name }}-ranks
        - --master-port={{ include "leaveout.rendezvousPort" . }}
        - --max-restarts={{ $distributed.maxRestarts }}
        - --no-python
        - leaveout
        - serve
      {{- else }}
      command: [leaveout, serve]
      {{- end }}
      env: {{- include "leaveout.env" . | nindent 8 }}
      ports:
        - {name: grpc, containerPort: 50051}
        - {name: health, containerPort: 50052}
        - {name: metrics, containerPort: 9464}
      startupProbe:
        {{- include "leaveout.probe" . | nindent 8 }}
        periodSeconds: 5
        # Rank 0 serves only once the other pods have been scheduled and have pulled the image.
        failureThreshold: {{ ternary 180 60 $distributed.enabled }}
      readinessProbe:
        {{- include "leaveout.probe" . | nindent 8 }}
        periodSeconds: 5
        failureThreshold: 2
      livenessProbe:
        {{- include "leaveout.probe" . | nindent 8 }}
        periodSeconds: 20
        failureThreshold: 6
      lifecycle:
        preStop:
          exec:
            command: [sleep, {{ quote .Values.preStopSeconds }}]
      resources: {{- toYaml $resources | nindent 8 }}
      {{- include "leaveout.containerSecurity" . | nindent 6 }}
      volumeMounts:
        - {name: store, mountPath: /var/lib/leaveout}
        - {name: tmp, mountPath: /tmp}
        - {name: cache, mountPath: /var/tmp}
        {{- if $distributed.enabled }}
        - {name: shm, mountPath: /dev/shm}
        {{- end }}
        {{- range $volume, $secret := $secrets }}
        {{- if $secret }}
        - {name: {{ $volume }}, mountPath: /etc/leaveout/{{ $volume }}, readOnly: true}
        {{- end }}
        {{- end }}
  volumes:
    - name: store
      persistentVolumeClaim: {claimName: {{ .Values.store.existingClaim | default (print $name "-store") | quote }}}
    - name: tmp
      emptyDir: {}
    - name: cache
      emptyDir: {}
    {{- if $distributed.enabled }}
    # NCCL needs more than a container's default of 64 MiB.
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ $distributed.sharedMemory }}}
    {{- end }}
    {{- range $volume, $secret := $secrets }}
    {{- if $secret }}
    - name: {{ $volume }}
      secret:
        secretName: {{ quote $secret }}
        defaultMode: 0440
        {{- if ne $volume "tls" }}
        # An authority's Secret may hold its key too.
        items: [{key: ca.crt, path: ca.crt}]
        {{- end }}
    {{- end }}
    {{- end }}
{{- end -}}
