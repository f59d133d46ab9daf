# The part of /openapi.json that is the same on every server. openapi.py adds each model's routes.
openapi: 3.1.0
info:
  title: servekit
  description: A model's routes without a version go to its default version.
security: [{}, {token: []}]
paths:
  /v2/health/live:
    get:
      operationId: serverLive
      summary: Whether the server is running
      tags: [server]
      security: []
      responses:
        "200": {description: The server is running.}
  /v2/health/ready:
    get:
      operationId: serverReady
      summary: Whether every model can answer
      tags: [server]
      security: []
      responses:
        "200": {description: Every model can answer.}
        "503": {description: A model can't answer.}
  /v2/health/serving:
    get:
      operationId: serverServing
      summary: Whether any model can answer
      tags: [server]
      security: []
      responses:
        "200": {description: A model can answer.}
        "503": {description: "No model can answer, or the server is stopping."}
  /v2:
    get:
      operationId: serverMetadata
      summary: The server's name, version and protocol extensions
      tags: [server]
      responses:
        "200":
          description: The server's metadata.
          content:
            application/json:
              schema:
                type: object
                required: [name, version, extensions]
                properties:
                  name: {type: string}
                  version: {type: string}
                  extensions: {type: array, items: {type: string}}
        default: &error {$ref: "#/components/responses/Error"}
  /v2/repository/index:
    post:
      operationId: listModels
      summary: Every served version, with its state
      tags: [server]
      responses:
        "200":
          description: The versions, sorted by their model's name.
          content:
            application/json:
              schema:
                type: array
                items:
                  type: object
                  required: [name, version, state, reason]
                  properties:
                    name: {type: string}
                    version: {type: string}
                    state: {enum: [READY, LOADING, UNAVAILABLE]}
                    reason: {enum: ["", asleep, failed]}
        default: *error
  /v2/models/{model}:
    parameters: &model
      - &name {name: model, in: path, required: true, schema: {type: string}}
    get: &metadata
      operationId: modelMetadata
      summary: A model's versions and tensors
      tags: [server]
      responses:
        "200":
          description: The model's metadata.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/ModelMetadata"}
        default: *error
  /v2/models/{model}/config:
    parameters: *model
    get: &config
      operationId: modelConfig
      summary: A model's configuration, in Triton's form
      tags: [server]
      responses:
        "200":
          description: Triton's ModelConfig message.
          content:
            application/json:
              schema: {type: object, required: [name, max_batch_size, input, output]}
        default: *error
  /v2/models/{model}/ready:
    parameters: *model
    get: &ready
      operationId: modelReady
      summary: Whether a model can answer
      tags: [server]
      security: []
      responses:
        "200": {description: "The model can answer, though it may have to wake first."}
        default: {description: "The model can't answer, or is not served."}
  /v2/models/{model}/versions/{version}:
    parameters: &version
      - *name
      - {name: version, in: path, required: true, schema: {type: string}}
    get: {<<: *metadata, operationId: versionMetadata}
  /v2/models/{model}/versions/{version}/config:
    parameters: *version
    get: {<<: *config, operationId: versionConfig}
  /v2/models/{model}/versions/{version}/ready:
    parameters: *version
    get: {<<: *ready, operationId: versionReady}
components:
  securitySchemes:
    token:
      type: http
      scheme: bearer
      description: Needed if the server checks tokens. `servekit token` prints it.
  parameters:
    Deadline:
      name: X-Deadline-Ms
      in: header
      description: The milliseconds after which the client no longer wants an answer.
      schema: {type: integer, minimum: 1}
  requestBodies:
    Files:
      description: One file as the body, or any number in a form or in JSON.
      required: true
      content:
        application/octet-stream:
          schema: &file {type: string, format: binary}
        multipart/form-data:
          schema:
            type: object
            required: [data]
            properties:
              data: {type: array, items: *file}
        application/json:
          schema:
            type: object
            oneOf: [{required: [image]}, {required: [images]}]
            properties:
              image: &base64 {type: string, contentEncoding: base64}
              images: {type: array, items: *base64}
    Unknown:
      description: Whatever the model's handler reads.
      content:
        application/octet-stream: {schema: *file}
        application/json: {schema: {}}
  responses:
    Error:
      description: The request failed.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Error"}
    Unknown:
      description: Whatever the model's handler returns.
      content:
        "*/*": {schema: {}}
    Inference:
      description: The outputs, as the Open Inference Protocol defines them.
      content:
        application/json:
          schema:
            type: object
            required: [model_name, outputs]
            properties:
              model_name: {type: string}
              model_version: {type: string}
              id: {type: string}
              outputs: {type: array, items: {$ref: "#/components/schemas/Tensor"}}
        application/octet-stream: {schema: *file}
  schemas:
    Error:
      type: object
      required: [code, type, message]
      properties:
        code: {type: integer, description: The HTTP status.}
        type: {type: string}
        message: {type: string}
        error: {type: string, description: "The message again, for v2 clients."}
    Frames:
      description: What any task's reply gains for a video, an animation or a file of several images.
      properties:
        frames:
          description: The frames that were read, each with its own result.
          type: array
          items:
            type: object
            required: [frame, seconds]
            properties:
              frame: {type: integer, description: Counted from 0.}
              seconds: {description: "When the frame is shown, or null for a page."}
        warnings:
          description: Present only when a part of the file was not read.
          type: array
          items: {type: object, properties: {type: {type: string}, message: {type: string}}}
    TensorMetadata:
      type: object
      required: [name, datatype, shape]
      properties:
        name: {type: string}
        datatype: {type: string}
        shape: {type: array, items: {type: integer}, description: -1 is any length.}
        optional: {type: boolean}
    Tensor:
      type: object
      required: [name, datatype, shape, data]
      properties:
        name: {type: string}
        datatype: {type: string}
        shape: {type: array, items: {type: integer, minimum: 0}}
        data: {type: array, items: {}, description: "The values, with a file in base64."}
    ModelMetadata:
      type: object
      required: [name, versions, platform, inputs, outputs]
      properties:
        name: {type: string}
        versions: {type: array, items: {type: string}}
        platform: {type: string}
        inputs: &tensors {type: array, items: {$ref: "#/components/schemas/TensorMetadata"}}
        outputs: *tensors
        warnings: {type: array, items: {type: string}}
