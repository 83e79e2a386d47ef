"""Find out where the time goes while a batch is produced. docs/method.md explains why it takes four probes."""
