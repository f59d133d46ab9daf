# Needs `pip install transformers`. docs/detectors.md lists the options.
handler: embedder
networks:
  model:
    weights: hf:facebook/dinov2-small

workers: auto
batchSize: 4
jobQueueSize: 64
