framework_id: iso_42001
name: ISO/IEC 42001
version: "2023"
source: ISO/IEC 42001:2023, Annex A. The titles are paraphrases, and the controls a selection.
controls:
  - {control_id: A.2.2, category: governance, title: There is a policy for AI}
  - {control_id: A.4.4, category: governance, title: Tools are documented, covered_by: [signed-roles]}
  - {control_id: A.5.2, category: risk management, title: Impacts are assessed}
  - {control_id: A.6.2.5, category: governance, title: Deployment is controlled, covered_by: [signed-roles]}
  - {control_id: A.6.2.6, category: robustness, title: Operation is monitored, covered_by: [rogue-detection]}
  - {control_id: A.6.2.8, category: logging, title: Events are logged, covered_by: [journal]}
  - {control_id: A.7.2, category: data, title: Data is managed, covered_by: [personal-data, retention]}
  - {control_id: A.9.2, category: oversight, title: Use is responsible, covered_by: [human-approval]}
  - {control_id: A.9.4, category: governance, title: Use keeps to the intended purpose, covered_by: [purposes, gate]}
