package exeat.org_test

import data.exeat.org

test_the_refusal_says_how_deep if {
	deep := {"agent": {"path": "a/b/c", "task": null}, "chain": [{}, {}, {}]}

	org.deny == {"a/b/c is 3 agents deep, and the limit is 2"} with input as deep
}
