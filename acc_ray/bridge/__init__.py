"""What passes between collectives: envelopes, and JetStream to carry them."""
