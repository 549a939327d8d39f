# Category A. The gate asks `data.acc.decision` about every model call, tool call and answer.
#
# input: kind ("input" for a model call, "tool", "output"), tool, args, listed, mode, tainted, approved,
#        steps, tokens, millis (all spent so far) and now. For a child task: left and timeout.
#        For a call that hands work on: cycle and hops.
# data:  stopped, evidence, and role: mode, tools, budget, trust_workspace and rules (Category C, by kind and tool).
#
# An allow is explicit and comes last. Whatever is missing or has the wrong type ends in a denial or a question.
package acc

default decision := {"verdict": "deny", "rules": ["A-input"]}

decision := ruling if well_formed

well_formed if {
	is_string(input.tool)
	is_object(input.args)
	is_boolean(input.listed)
	is_boolean(input.tainted)
	is_boolean(input.approved)
	is_number(input.steps)
	is_number(input.tokens)
	is_number(input.millis)
	is_number(input.now)
	is_boolean(data.stopped)
	is_object(data.role.rules[input.kind])
	is_number(width)
}

ruling := {"verdict": "deny", "rules": ["A-stop"]} if {
	data.stopped
} else := {"verdict": "deny", "rules": sort(denials)} if {
	count(denials) > 0
} else := {"verdict": "allow", "rules": []} if {
	count(questions) == 0
} else := {"verdict": "allow", "rules": sort(questions)} if {
	input.approved
} else := {"verdict": "ask", "rules": sort(questions)}

# Modes. A task may narrow its role's mode and never widen it.

width := min([widths[input.mode], widths[data.role.mode]])

widths := {"PLAN": 0, "ASK_PERMISSIONS": 1, "ACCEPT_EDITS": 2, "AUTO": 3}

width_to_run := {"read": 0, "edit": 2, "write": 3}

tool := data.role.tools[input.tool] if input.kind == "tool"

granted if {
	tool.effect in {"read", "edit", "write"}
	tool.risk in {"low", "medium", "high", "critical"}
	is_boolean(tool.network)
}

needs_a_person if tool.risk in {"high", "critical"}

denials contains "A-grant" if {
	input.kind == "tool"
	not granted
}

denials contains "A-plan" if {
	width == 0
	tool.effect != "read"
}

denials contains "A-plan" if {
	width == 0
	needs_a_person
}

questions contains "A-mode" if width < width_to_run[tool.effect]

questions contains "A-risk" if needs_a_person

# Taint. A task that has read untrusted text may be following someone else's instructions.

questions contains "A-taint" if {
	input.tainted
	tool.effect == "write"
}

# What is read from a trusted workspace taints nothing, so nothing tainted may get into it unseen.
questions contains "A-taint" if {
	input.tainted
	tool.effect == "edit"
	data.role.trust_workspace
}

questions contains "A-destination" if {
	input.tainted
	tool.network
	input.listed == false
}

# For the built-in fetch, a role's destinations are an allow-list from the first call on.
questions contains "A-egress" if {
	input.tainted == false
	tool.fenced
	input.listed == false
}

# Runtime evidence, where it is enforced.

denials contains id if some id in data.evidence.enforced

# Budgets (Category B) are checked before each model call.

denials contains id if {
	input.kind == "input"
	some measure, id in {"steps": "B-steps", "tokens": "B-tokens", "millis": "B-seconds"}
	not within_budget(measure)
}

within_budget(measure) if {
	is_number(data.role.budget[measure])
	input[measure] < data.role.budget[measure]
}

denials contains "B-tree" if {
	input.kind == "input"
	some amount in input.left
	not is_positive(amount)
}

denials contains "B-timeout" if {
	input.kind == "input"
	input.millis >= input.timeout
}

# Handing work on.

denials contains "A-cycle" if {
	tool.hands_on
	object.get(input, "cycle", true) != false
}

denials contains "A-hops" if {
	tool.hands_on
	not is_positive(object.get(input, "hops", 0))
}

is_positive(amount) if {
	is_number(amount)
	amount > 0
}

# Category C. A rule fires unless one of its tests is shown to fail, so a field that is missing,
# or of a type that the test cannot read, fires it.

denials contains rule.id if {
	some rule in fired
	rule.then != "ask"
}

questions contains rule.id if some rule in fired

fired contains rule if {
	some rule in data.role.rules[input.kind][input.tool]
	not cleared(rule)
}

cleared(rule) if {
	some test in rule.tests
	fails(test.op, value_at(input.args, test.path), test.operand)
}

value_at(args, path) := found if {
	found := object.get(args, path, {"missing": true})
	found != {"missing": true}
}

fails(op, value, operand) if {
	op in {"gt", "gte", "lt", "lte"}
	number := as_number(value)
	not compares(op, number, operand)
}

fails("eq", value, operand) if {
	comparable(value, operand)
	value != operand
}

fails("ne", value, operand) if value == operand

fails("in", value, operand) if {
	some item in operand
	comparable(value, item)
	not value in operand
}

fails("not_in", value, operand) if value in operand

fails("contains", value, operand) if {
	is_string(value)
	contains(lower(value), lower(operand)) == false
}

fails("contains", value, operand) if {
	is_array(value)
	every item in value {
		is_string(item)
		contains(lower(item), lower(operand)) == false
	}
}

fails("prefix", value, operand) if {
	is_string(value)
	startswith(value, operand) == false
}

fails("matches", value, operand) if {
	is_string(value)
	regex.match(operand, value) == false
}

as_number(value) := value if is_number(value)

# A decimal travels as text, so that it stays exact.
as_number(value) := to_number(value) if {
	is_string(value)
	regex.match(`^-?(0|[1-9][0-9]{0,29})(\.[0-9]{1,30})?$`, value)
}

compares("gt", value, operand) if value > operand

compares("gte", value, operand) if value >= operand

compares("lt", value, operand) if value < operand

compares("lte", value, operand) if value <= operand

comparable(value, operand) if type_name(value) == type_name(operand)

comparable(null, _)

comparable(_, null)

# Lets a role with a pattern that RE2 cannot read be refused before it is signed.
valid_pattern := regex.is_valid(input)
