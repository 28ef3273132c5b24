# Two cores for the model's threads, and one for the engine and Ray.
- op: add
  path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    limits: {cpu: "3", memory: 8Gi}
