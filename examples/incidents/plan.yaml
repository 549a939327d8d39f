plan_id: incidents
steps:
  - step_id: ingest
    role: ingester
    for_each: input
    task_description: Copy this report as plain text.
  - step_id: analyse
    role: analyst
    for_each: ingest
    task_description: In one sentence, say what happened, in which shop, and how many euros it cost.
  - step_id: sum-up
    role: synthesizer
    depends_on: [analyse]
    task_description: Write a numbered list of all these shops. For each, give its name and its cost in euros.
    reviewer: reviewer
