framework_id: soc2
name: SOC 2
version: "2017"
source: AICPA Trust Services Criteria. The titles are paraphrases, and the criteria a selection.
controls:
  - {control_id: CC2.1, category: logging, title: Sound information supports control, covered_by: [journal]}
  - {control_id: CC5.2, category: security, title: Technology is under general controls, covered_by: [gate]}
  - {control_id: CC6.2, category: security, title: Users are registered before they get access}
  - {control_id: CC6.3, category: security, title: Access follows roles and least privilege, covered_by: [signed-roles, gate]}
  - {control_id: CC6.8, category: security, title: Unauthorised software is detected, covered_by: [runtime-evidence]}
  - {control_id: CC7.2, category: robustness, title: Anomalies are watched for, covered_by: [rogue-detection]}
  - {control_id: CC7.4, category: oversight, title: Incidents are contained, covered_by: [stop-all]}
  - {control_id: CC8.1, category: governance, title: Changes are authorised and recorded, covered_by: [signed-roles, journal]}
  - {control_id: C1.2, category: data, title: Confidential information is disposed of, covered_by: [retention]}
