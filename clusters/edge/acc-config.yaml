deploy_mode: edge
agent:
  collective_id: sol-01
  role: sorter
signaling:
  folder: nats/sol-01 # from `acc bridge init` on the hub
  run_server: true
# With no internet, name the folders from `acc models pull --to`:
# llm:
#   model: models/chat
#   embedding_model_path: models/embedder
