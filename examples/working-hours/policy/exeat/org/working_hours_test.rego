package exeat.org_test

import data.exeat.org

test_missing_hours_refuse if {
	monday := time.parse_rfc3339_ns("2030-01-07T10:00:00Z")

	count(org.deny) == 0 with input.secrets as ["api"] with time.now_ns as monday
	count(org.deny) == 1 with input.secrets as ["api"] with time.now_ns as monday with data.hours as {}
}
