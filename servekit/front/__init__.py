"""The front: the Java that servekit adds to TorchServe's JVM, its build, and its reports."""
