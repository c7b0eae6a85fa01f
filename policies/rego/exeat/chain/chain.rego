# METADATA
# title: The built-in policy
# description: |
#   A request may leave when every link of the agent's chain allows it and none denies it.
#   `data.links` holds the chain's grants, laid out by policies/layout.py. `input` is one request,
#   with every method and path that a server might take it to have.
package exeat.chain

# METADATA
# entrypoint: true
decision := {"allow": unanimous(verdicts), "links": verdicts, "asks": asks, "unread": unread} if {
	verdicts := [verdict(link) | some link in data.links]
}

# Counting against `data.links` means that a link with no verdict is a no.
unanimous(verdicts) if {
	count(verdicts) > 0
	count([1 | verdicts[_].why == "allowed"]) == count(data.links)
} else := false

# The rules that want a person's approval first, each as its link's place and its own.
asks := [[place, rule.index] |
	some place, link in data.links
	some rule in covering(link.ask)
]

# The kinds of call that a rule would like to see. The gate reads the body, and asks again.
unread := [rule.calls.kind |
	some link in data.links
	some rule in for_endpoint(link.readers)
	not was_read(rule.calls.kind)
	some path in input.folded_paths
	matches(rule.calls.scope, path)
]

# What one link says. `matched` has an entry for each reading of the request: the rules that allow
# that reading, each with the non-public addresses that it grants.
verdict(link) := {"why": "deny_rule", "rule": index} if {
	index := covering(link.deny)[0].index
} else := {"why": "hidden"} if {
	is_tunnel
	some rule in for_endpoint(link.ask)
	rule.looks_inside
} else := {"why": "secret"} if {
	some secret in input.secrets
	not secret in link.secrets
} else := {"why": "allowed", "matched": matched} if {
	matched := by_reading(carrying_credentials(near(link.allow, input.paths)))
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

for_endpoint(rules) := array.concat(
	[rule | some rule in rules.named[input.host]; one_of(input.port, rule.ports)],
	by_wildcard(rules),
)

# The same after a quick first cut, which leaves out only rules whose paths can't match.
near(rules, paths) := array.concat(close, by_wildcard(rules)) if {
	[path] := paths
	close := [rule |
		some rule in rules.named[input.host]
		startswith(path, rule.prefix)
		one_of(input.port, rule.ports)
	]
} else := for_endpoint(rules)

by_wildcard(rules) := [rule |
	some rule in rules.wildcard
	endswith(input.host, rule.suffix)
	one_of(input.port, rule.ports)
]

is_tunnel if input.protocol in {"tcp", "tls"}

was_read(kind) if kind in input.intent.kinds

# --- Allow rules must hold for every reading, and for every call in the body.

by_reading(rules) := [[rule.result | some rule in rules; allows(rule, method, path, call)] |
	some method in input.methods
	some path in input.paths
	some call in calls
]

default calls := [null]

calls := input.intent.calls if {
	count(input.intent.calls) > 0
} else := input.git.updates if {
	count(input.git.updates) > 1
}

carrying_credentials(rules) := [rule | some rule in rules; rule.other_credentials; named(rule)] if {
	input.foreign
} else := [rule | some rule in rules; named(rule)]

# `*` alone never carries a secret.
named(rule) if {
	rule.suffix != ""
} else if {
	count(input.secrets) == 0
}

allows(rule, method, path, call) if {
	matches(rule.paths, path)
	one_of(method, rule.methods)
	input.protocol in rule.protocols
	allows_content(rule, method, call)
}

allows_content(rule, method, call) if {
	rule.plain
} else if {
	covers_call(rule.calls, call)
} else if {
	method == input.git.method
	matches(rule.git.repos, input.git.repo)
	allows_git(rule.git, input.git, call)
}

allows_git(_, git, _) if git.service == "fetch"

allows_git(rule, git, call) if {
	git.service == "push"
	count(rule.push) > 0
	is_array(git.updates)
	every update in at_stake(git, call) {
		matches(rule.push, update.ref)
		one_of(update.action, rule.actions)
	}
}

# Each ref of a push may be granted by a rule of its own.
at_stake(git, call) := [call] if {
	call.ref
} else := git.updates

# --- Deny and ask rules need only one reading or call, and ignore case. What they can't see, in a
# tunnel or in a body that was not read, they take to be what they are looking for.

covering(rules) := for_endpoint(rules) if {
	is_tunnel
} else := [rule | some rule in near(rules, input.folded_paths); covers(rule)]

covers(rule) if {
	covers_path(rule)
	covers_content(rule)
	some method in input.methods
	one_of(method, rule.methods)
}

covers_path(rule) if {
	some path in input.folded_paths
	matches(rule.paths, path)
}

covers_content(rule) if rule.plain

covers_content(rule) if {
	kind := rule.calls.kind
	not was_read(kind)
}

covers_content(rule) if {
	some call in input.intent.folded_calls
	covers_call(rule.calls, call)
}

covers_content(rule) if {
	matches(rule.git.repos, input.git.folded_repo)
	covers_git(rule.git, input.git)
}

covers_git(rule, _) if count(rule.push) == 0

covers_git(_, git) if git.updates == null

covers_git(rule, git) if {
	some update in git.updates
	matches(rule.push, update.folded_ref)
	one_of(update.action, rule.actions)
}

# --- Lists and patterns. `null` stands for a list that the rule omits, which matches anything.

covers_call(rule, call) if {
	call.kind == rule.kind
	some covered in rule.covers
	matches(covered.actions, call.action)
	matches(covered.names, call.name)
}

one_of(value, values) if {
	values == null
} else if {
	value in values
}

matches(patterns, text) if {
	patterns == null
} else if {
	some pattern in patterns
	fits(pattern, text)
}

fits(pattern, text) if {
	startswith(text, pattern.below)
} else if {
	text == pattern.exact
} else if {
	contains(text, pattern.holds)
	fits_wildcards(pattern, text)
}

fits_wildcards(pattern, text) if {
	regex.match(pattern.regex, text)
} else if {
	parts := split(text, "/")
	true in {pattern.open, count(parts) == count(pattern.segments)}
	every place, segment in pattern.segments {
		fits_segment(segment, parts[place])
	}
}

fits_segment(segment, part) if segment == part

fits_segment("*", part) if part != ""
