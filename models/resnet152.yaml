handler: classifier
networks:
  model:
    # Where the hub refuses these, `weights: random` allows timing, with meaningless answers.
    weights: hf:timm/resnet152.a1_in1k
    architecture: resnet152
options:
  top_k: 5

workers: auto
batchSize: 4
maxBatchDelay: 1
jobQueueSize: 128
