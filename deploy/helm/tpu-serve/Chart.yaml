apiVersion: v2
name: tpu-serve
description: Serves a language model on a TPU slice of GKE, over gRPC and the OpenAI API
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # for the pre-stop hook that sleeps
