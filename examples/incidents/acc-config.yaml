agent:
  collective_id: incidents
agents: [{role: ingester}, {role: analyst}, {role: synthesizer}, {role: reviewer}]
llm:
  temperature: 0
