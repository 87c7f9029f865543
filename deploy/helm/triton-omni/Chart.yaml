apiVersion: v2
name: triton-omni
description: Omni models on NVIDIA Triton, in one pod or with pods for each stage
type: application
version: 0.1.0
appVersion: 0.1.0
