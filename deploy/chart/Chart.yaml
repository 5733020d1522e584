apiVersion: v2
name: ap2serve
description: An inference server for image classifiers that says how sure it is, in one pass
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
