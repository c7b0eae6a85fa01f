# METADATA
# description: An agent may delegate, but its delegates may not pass the work on again.
package exeat.org

# METADATA
# entrypoint: true
deny contains msg if {
	_depth > 2
	msg := sprintf("%s is %d agents deep, and the limit is 2", [input.agent.path, _depth])
}

# A task adds a link to the chain, but is the same agent.
_depth := count(input.chain) - 1 if is_string(input.agent.task)

else := count(input.chain)
