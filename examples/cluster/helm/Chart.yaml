apiVersion: v2
name: trtstack
description: Replicas of `trtstack serve`
version: 0.1.0
kubeVersion: ">=1.28.0-0"
