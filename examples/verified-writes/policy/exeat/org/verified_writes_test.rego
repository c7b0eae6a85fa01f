package exeat.org_test

import data.exeat.org

test_an_agent_of_unknown_trust_may_not_write if {
	count(org.deny) == 1 with input as {"agent": {}, "request": {"method": "PUT"}}
}
