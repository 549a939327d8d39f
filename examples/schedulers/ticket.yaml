apiVersion: agent-controller.dev/v1alpha1
kind: Agent
metadata: {name: ticket-sorter}
spec:
  model: {provider: openai, name: embedded}
  persona: {role: You sort a bank's support tickets.}
  task: "Which team is this for? ${inputs.text}"
  tools: []
  runtime: {type: local}
  outputSchema:
    type: object
    properties: {team: {enum: [cards, transfers, other]}}
    required: [team]
    additionalProperties: false
