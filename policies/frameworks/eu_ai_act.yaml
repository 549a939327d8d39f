framework_id: eu_ai_act
name: EU AI Act
version: "2024/1689"
source: Regulation (EU) 2024/1689. The titles are paraphrases, and the articles a selection.
controls:
  - {control_id: Art-9, category: risk management, title: Risks are met with measures, covered_by: [gate, budgets, rules]}
  - {control_id: Art-10, category: data, title: Training and test data are governed}
  - {control_id: Art-12, category: logging, title: Events are recorded automatically, covered_by: [journal]}
  - {control_id: Art-13, category: transparency, title: Deployers are told the purpose and the limits, covered_by: [purposes]}
  - {control_id: Art-14, category: oversight, title: People can intervene and stop the system, covered_by: [human-approval, stop-all]}
  - {control_id: Art-15, category: robustness, title: The system withstands errors and misuse, covered_by: [gate, rogue-detection]}
  - {control_id: Art-50, category: transparency, title: People are told that they deal with AI}
