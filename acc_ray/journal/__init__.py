"""One signed hash chain of events, with the state tables and artifacts that go with it."""
