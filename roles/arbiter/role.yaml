# The arbiter is an actor of the runtime, and calls no model. Listing it under `agents` starts no second one.
role_definition:
  purpose: Holds the collective's key, signs roles and what was learned, wakes agents, and seals the journal.
  replicas: 0
  memory: false
