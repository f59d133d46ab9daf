anyOf:
  - type: object
    required: [predictions]
    properties:
      predictions:
        description: The labels, best first.
        type: array
        items:
          type: object
          required: [label, score]
          properties:
            label: {type: string}
            index: {type: integer, description: "The label's position in the model's labels."}
            score: {type: number}
  - description: With `reply_format=stock`, each label's score, best first.
    type: object
    additionalProperties: {type: number}
