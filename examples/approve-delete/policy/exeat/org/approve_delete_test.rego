package exeat.org_test

import data.exeat.org

test_the_approver_is_told_what_goes if {
	request := {"method": "DELETE", "host": "api.example.com", "path": "/items/7"}

	org.ask == {"it deletes api.example.com/items/7"} with input.request as request
}
