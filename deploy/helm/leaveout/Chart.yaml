apiVersion: v2
name: leaveout
description: A gRPC service that tells which training rows drove a model's output
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.28.0-0"
