handler: classifier
networks:
  model:
    weights: hf:timm/resnet50.a1_in1k
    precision: int8
options:
  top_k: 5

workers: auto
batchSize: 4
maxBatchDelay: 1
jobQueueSize: 128
