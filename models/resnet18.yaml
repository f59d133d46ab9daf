# The file's name is the model's name. docs/models.md lists every key.
handler: classifier
networks:
  model:
    weights: hf:timm/resnet18.a1_in1k
    precision: int8
options:
  top_k: 5

workers: auto # one a core, counted where the archive is served
batchSize: 4
maxBatchDelay: 1 # ms; with 1, an idle worker waits for no more requests
jobQueueSize: 192 # more waiting requests than this get a 503
