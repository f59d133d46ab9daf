"""A Broker on Kafka, through librdkafka."""
