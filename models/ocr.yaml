# PP-OCRv6 small reads Latin scripts, Chinese and Japanese. docs/ocr.md shows how to change that.
handler: ocr
networks:
  detector:
    weights: hf:PaddlePaddle/PP-OCRv6_small_det_onnx@28fe5895c24fd108c19eb3e8479f4ab385fbfc62
    sha256: d73e0058b7a8086bbd57f3d10b8bcd4ff95363f67e06e2762b5e814fe9c9410e
    precision: auto
  recogniser:
    weights: hf:PaddlePaddle/PP-OCRv6_small_rec_onnx@b8f84f0b80c529de40b4fbb3544b84fa7233a513
    sha256: 5435fd747c9e0efe15a96d0b378d5bd157e9492ed8fd80edf08f30d02fa24634
    precision: auto # the fastest of int8, bf16 and fp32 that reads as well as fp32
options:
  min_score: 0.5
example: samples/receipt.png

workers: auto
batchSize: 1 # a page keeps a core busy, so a batch would only make its requests wait
jobQueueSize: 128
responseTimeout: 600 # s; enough for 50 dense pages on one core
