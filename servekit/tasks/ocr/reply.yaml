type: object
required: [text, pages]
properties:
  text: {type: string, description: "All the text, in reading order."}
  document:
    description: "With another `format` than json. It is the whole body of the reply to one file,
      unless the request has `Accept: application/json`."
    type: object
    properties: {content_type: {type: string}, text: {type: string}, base64: {type: string}}
  pages:
    type: array
    items:
      type: object
      required: [lines]
      properties:
        number: {type: integer, description: "The page's number in its file, from 1."}
        width: {type: integer}
        height: {type: integer}
        lines:
          type: array
          items:
            type: object
            required: [box]
            properties:
              text: {type: string}
              score: {type: number}
              box: &box
                description: Four [x, y] corners in pixels, clockwise from the text's top left.
                type: array
                minItems: 4
                maxItems: 4
                items: {type: array, minItems: 2, maxItems: 2, items: {type: number}}
              words:
                description: With words=true.
                type: array
                items:
                  type: object
                  properties: {text: {type: string}, score: {type: number}, box: *box}
              source: {description: On a page whose source is `both`., enum: [ocr, text_layer]}
        source: {description: With text_layer=auto or only., enum: [ocr, text_layer, both]}
        tables:
          description: With tables=true. An empty cell is an empty string.
          type: array
          items:
            type: object
            properties:
              box: *box
              rows: {type: array, items: {type: array, items: {type: string}}}
              header_rows: {type: integer, description: How many of the first rows are headings.}
              spans:
                description: Each cell of several rows or columns. Its text is in the first of them.
                type: array
                items:
                  type: object
                  properties:
                    row: {type: integer}
                    column: {type: integer}
                    rows: {type: integer}
                    columns: {type: integer}
        warnings:
          description: Present only when some of the page's text is missing from the reply.
          type: array
          items:
            type: object
            properties:
              type: {type: string}
              message: {type: string}
              boxes: {type: array, items: *box}
