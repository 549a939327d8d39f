# The observer is an actor of the runtime, and calls no model. Listing it under `agents` starts no second one.
role_definition:
  purpose: Reads the journal and reports how the collective is doing. It changes nothing.
  replicas: 0
  memory: false
