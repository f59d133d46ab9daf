type: object
required: [embedding]
properties:
  embedding:
    anyOf:
      - {type: array, items: {type: number}}
      - {type: string, description: "With `encoding=base64`, little-endian float32."}
