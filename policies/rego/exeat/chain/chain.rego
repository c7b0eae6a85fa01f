# METADATA
# title: The built-in policy
# description: |
#   A request may leave when every link of the agent's chain allows it and none denies it.
#   `data.links` holds the chain's grants, laid out by policies/builtin.py. `input` is one request,
#   with every method and path that a server might take it to have.
package exeat.chain

# METADATA
# entrypoint: true
decision := {"allow": unanimous(verdicts), "links": verdicts} if {
	verdicts := [verdict(link) | some link in data.links]
}

# Counting against `data.links` means that a link with no verdict is a no.
unanimous(verdicts) if {
	count(verdicts) > 0
	count([1 | verdicts[_].why == "allowed"]) == count(data.links)
} else := false

# What one link says. `matched` has an entry for each reading of the request: the rules that allow
# that reading, each with the non-public addresses that it grants.
verdict(link) := {"why": "deny_rule", "rule": rule} if {
	rule := [rule.index | some rule in for_endpoint(link.deny); denies(rule)][0]
} else := {"why": "secret"} if {
	some secret in input.secrets
	not secret in link.secrets
} else := {"why": "allowed", "matched": matched} if {
	matched := by_reading([rule | some rule in for_endpoint(link.allow); carries_credentials(rule)])
	complete(matched)
} else := {"why": shortfall(by_reading(for_endpoint(link.allow)))}

shortfall(matched) := "credentials" if {
	complete(matched)
} else := "some_readings" if {
	some rules in matched
	count(rules) > 0
} else := "no_rule"

complete(matched) if {
	count(matched) > 0
	not [] in matched
}

by_reading(rules) := [[rule.result | some rule in rules; allows(rule, method, path)] |
	some method in input.methods
	some path in input.paths
]

# --- Hosts and ports

for_endpoint(rules) := array.concat(
	[rule | some rule in rules.named[input.host]; one_of(input.port, rule.ports)],
	[rule |
		some rule in rules.wildcard
		endswith(input.host, rule.suffix)
		one_of(input.port, rule.ports)
	],
)

# --- Allow rules must hold for every reading

carries_credentials(rule) if {
	carries_secrets(rule)
	carries_foreign(rule)
}

carries_secrets(rule) if input.secrets == []

else if rule.suffix != "" # `*` alone never carries a secret

carries_foreign(rule) if input.foreign == false

else if rule.other_credentials

allows(rule, method, path) if {
	rule.git == null
	matches(rule.paths, path)
	one_of(method, rule.methods)
	input.protocol in rule.protocols
} else if {
	method == input.git.method
	input.protocol in rule.protocols
	matches(rule.git.repos, input.git.repo)
	allows_git(rule.git, input.git)
}

allows_git(_, git) if git.service == "fetch"

allows_git(rule, git) if {
	git.service == "push"
	count(rule.push) > 0
	is_array(git.refs)
	every ref in git.refs {
		matches(rule.push, ref)
	}
}

# --- Deny rules need only one reading, and ignore case

# A tunnel would hide whatever the rule looks for.
denies(_) if input.protocol in {"tcp", "tls"}

denies(rule) if {
	rule.git == null
	some path in input.folded_paths
	matches(rule.paths, path)
	some method in input.methods
	one_of(method, rule.methods)
}

denies(rule) if {
	matches(rule.git.repos, input.git.folded_repo)
	denies_git(rule.git, input.git)
}

denies_git(rule, _) if rule.push == []

# A push whose refs could not be read may hold the denied one.
denies_git(_, git) if git.refs == null

denies_git(rule, git) if {
	some ref in git.folded_refs
	matches(rule.push, ref)
}

# --- Lists and patterns. `null` stands for a list that the rule omits, which matches anything.

one_of(value, values) if values == null

else if value in values

matches(patterns, text) if patterns == null

else if {
	some pattern in patterns
	fits(pattern, text)
}

fits(pattern, text) if startswith(text, pattern.below)

else if text == pattern.exact

else if {
	startswith(text, pattern.prefix)
	regex.match(pattern.regex, text)
}
