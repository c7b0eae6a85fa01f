# METADATA
# description: Secrets are used only while somebody is at work to notice.
package exeat.org

# METADATA
# entrypoint: true
deny contains "secrets may be used only in working hours" if {
	count(input.secrets) > 0
	not _working_hours
}

# Said as what must be true, so that missing data refuses.
_working_hours if {
	now := [time.now_ns(), data.hours.zone]
	time.weekday(now) in data.hours.days

	[hour, _, _] := time.clock(now)
	hour >= data.hours.from
	hour < data.hours.until
}
