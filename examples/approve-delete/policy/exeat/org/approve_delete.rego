# METADATA
# description: Whatever deletes something waits for a person.
package exeat.org

# METADATA
# entrypoint: true
ask contains msg if {
	input.request.method == "DELETE"
	msg := sprintf("it deletes %s%s", [input.request.host, input.request.path])
}

ask contains msg if {
	some update in input.request.git.refs
	update.action == "delete"
	msg := sprintf("it deletes %s of %s", [update.ref, input.request.git.repo])
}
