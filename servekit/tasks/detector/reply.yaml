anyOf:
  - type: object
    required: [width, height, detections]
    properties:
      width: {type: integer}
      height: {type: integer}
      detections:
        description: The objects, best first.
        type: array
        items:
          type: object
          required: [label, score, box]
          properties:
            label: {type: string}
            index: {type: integer, description: "The label's position in the model's labels."}
            score: {type: number}
            box:
              description: Left, top, right and bottom, in pixels of the image as a viewer shows it.
              type: array
              items: {type: number}
              minItems: 4
              maxItems: 4
  - description: With `reply_format=stock`, each object's box under its label, and its `score`.
    type: array
    items: {type: object}
