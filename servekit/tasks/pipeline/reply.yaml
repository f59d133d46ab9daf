type: object
required: [flags, steps]
properties:
  flags:
    description: The flags that the image raised.
    type: array
    items: {type: string}
  steps:
    description: Each step's usual result, a list of them for crops, or null if it did not run.
    type: object
