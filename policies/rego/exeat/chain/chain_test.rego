# The rules one at a time, on links laid out by hand. tests/policies/ runs whole grants in Wasm.
package exeat.chain_test

import data.exeat.chain

request := {
	"protocol": "https",
	"host": "api.test",
	"port": 443,
	"methods": ["GET"],
	"paths": ["/repos/App"],
	"folded_paths": ["/repos/app"],
	"secrets": [],
	"foreign": false,
}

any_request := {
	"suffix": "api.test",
	"ports": [443],
	"methods": null,
	"paths": null,
	"prefix": "",
	"plain": true,
	"protocols": ["https"],
	"other_credentials": false,
	"result": [0],
	"index": 0,
}

repos := {"paths": [{"exact": "/repos", "below": "/repos/"}]}

app := {"plain": false, "git": {
	"repos": [{"exact": "/app"}],
	"push": [{"exact": "/refs/heads/agent"}],
	"actions": null,
}}

update(ref) := {"ref": ref, "folded_ref": ref, "action": "update"}

push(updates) := {"methods": ["POST"], "git": {
	"service": "push",
	"method": "POST",
	"repo": "/app",
	"folded_repo": "/app",
	"updates": updates,
}}

rules(changes) := {
	"named": {"api.test": [object.union(any_request, change) | some change in changes]},
	"wildcard": [],
}

link(allowed, denied) := {"allow": rules(allowed), "deny": rules(denied), "secrets": ["github"]}

below(suffix) := object.union(link([], []), {"allow": {"wildcard": [rule]}}) if {
	rule := object.union(any_request, {"suffix": suffix})
}

decide(links, change) := decision if {
	asked := object.union(request, change)

	# regal ignore:with-outside-test-context
	decision := chain.decision with input as asked with data.links as links
}

why(one_link, change) := decide([one_link], change).links[0].why

test_an_empty_chain_is_refused if decide([], {}).allow == false

test_every_link_must_allow if {
	decide([link([{}], []), link([repos], [])], {}).allow == true
	decide([link([{}], []), link([], [])], {}).allow == false
	decide([link([], []), link([{}], [])], {}).allow == false
}

test_a_request_with_no_reading_is_refused if why(link([{}], []), {"paths": []}) == "no_rule"

test_host_port_protocol_and_method_must_all_match if {
	every change in [{"host": "other.test"}, {"port": 80}, {"protocol": "tcp"}, {"methods": ["PUT"]}] {
		why(link([{"methods": ["GET"]}], []), change) == "no_rule"
	}
}

test_a_wildcard_matches_only_below_its_name if {
	why(below(".test"), {}) == "allowed"
	why(below(".api.test"), {}) == "no_rule"
}

test_allowing_needs_every_reading if {
	why(link([repos], []), {"paths": ["/repos/../admin", "/admin"]}) == "some_readings"
}

test_denying_needs_one_reading if {
	why(link([{}], [repos]), {"folded_paths": ["/a/../repos", "/repos"]}) == "deny_rule"
	why(link([{}], [repos]), {"folded_paths": ["/repository"]}) == "allowed"
}

test_a_pattern_must_fit_whole if {
	one_segment := {"paths": [{"holds": "repos", "regex": "^/repos/[^/]+$"}]}
	why(link([one_segment], []), {}) == "allowed"
	why(link([one_segment], []), {"paths": ["/repos/a/b"]}) == "no_rule"
}

test_any_deny_rule_closes_a_tunnel if {
	tunnel := {"protocol": "tls", "methods": [""], "paths": [""], "folded_paths": ["/"]}
	why(link([{"protocols": ["tls"]}], []), tunnel) == "allowed"
	why(link([{"protocols": ["tls"]}], [repos]), tunnel) == "deny_rule"
}

test_a_secret_must_be_granted_and_its_host_named if {
	why(link([{}], []), {"secrets": ["github"]}) == "allowed"
	why(link([{}], []), {"secrets": ["github", "aws"]}) == "secret"
	why(below(""), {"secrets": ["github"]}) == "credentials"
}

test_another_credential_needs_leave if {
	why(link([{}], []), {"foreign": true}) == "credentials"
	why(link([{"other_credentials": true}], []), {"foreign": true}) == "allowed"
}

test_a_push_needs_every_ref_allowed if {
	why(link([app], []), push([update("/refs/heads/agent")])) == "allowed"
	why(link([app], []), push([update("/refs/heads/agent"), update("/refs/heads/main")])) == "some_readings"
}

test_unread_refs_are_never_allowed_and_always_denied if {
	why(link([app], []), push(null)) == "no_rule"
	why(link([{}], [app]), push(null)) == "deny_rule"
}

test_only_the_rules_that_matched_grant_addresses if {
	wide := {"methods": ["PUT"], "result": [1, "10.0.0.0/8"]}
	decision := decide([link([{"result": [0, "10.0.0.7/32"]}, wide], [])], {})
	decision.links[0].matched == [[[0, "10.0.0.7/32"]]]
}
