framework_id: nist_ai_rmf
name: NIST AI Risk Management Framework
version: "1.0"
source: NIST AI 100-1. The titles are paraphrases, and the controls a selection.
controls:
  - {control_id: GOVERN-1.2, category: governance, title: Policies for trustworthy AI are put into practice, covered_by: [gate, signed-roles]}
  - {control_id: GOVERN-1.6, category: governance, title: There is an inventory of AI systems, covered_by: [signed-roles]}
  - {control_id: GOVERN-2.2, category: governance, title: Staff are trained in AI risk}
  - {control_id: GOVERN-3.2, category: oversight, title: People's part in overseeing AI is defined, covered_by: [human-approval]}
  - {control_id: MAP-1.1, category: governance, title: The intended purpose is documented, covered_by: [purposes]}
  - {control_id: MEASURE-2.4, category: robustness, title: Behaviour is monitored in production, covered_by: [rogue-detection]}
  - {control_id: MEASURE-2.7, category: security, title: Security and resilience are evaluated, covered_by: [runtime-evidence]}
  - {control_id: MEASURE-2.8, category: logging, title: Transparency and accountability are examined, covered_by: [journal]}
  - {control_id: MEASURE-2.10, category: data, title: The risk to privacy is examined, covered_by: [personal-data]}
  - {control_id: MANAGE-2.4, category: oversight, title: A system that misbehaves can be disengaged, covered_by: [stop-all]}
  - {control_id: MANAGE-4.1, category: risk management, title: Feedback and overrides are taken up after deployment, covered_by: [feedback, rogue-detection]}
