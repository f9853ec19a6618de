apiVersion: v2
name: crossmix
description: A crossmix site or coordinator
version: 0.4.0
appVersion: 0.4.0
kubeVersion: ">=1.26.0-0"
