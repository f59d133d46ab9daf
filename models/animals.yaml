# A pipeline: one upload through several models, to one verdict. docs/pipelines.md has the keys.
handler: pipeline
steps:
  quick: {model: resnet18, options: {top_k: 1}}
  careful: {model: resnet50, options: {top_k: 1}, when: {step: quick, max_score: 0.7}}
flags:
  cat:
    any:
      - {step: quick, matches: '_cat$|^tabby$', min_score: 0.7}
      - {step: careful, matches: '_cat$|^tabby$'}

workers: auto
batchSize: 4
maxBatchDelay: 1
