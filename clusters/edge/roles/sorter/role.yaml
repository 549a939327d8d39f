# It asks the hub until it has learned, and then answers what is familiar by itself, also offline.
purpose: Say what a bank customer's message is about.
output: {type: string, enum: [card, transfer, other]}
reflexes: true
escalate_to: sol-dc-01/expert
escalate: always
