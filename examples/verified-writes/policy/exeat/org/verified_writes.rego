# METADATA
# description: An agent that no trusted issuer vouches for may read, and may not write.
package exeat.org

# METADATA
# entrypoint: true
deny contains "only a verified agent may write" if {
	not _verified
	not _reads
}

_verified if input.agent.trust == "verified"

# Reads are listed, and not writes, so that an unusual method counts as a write.
_reads if input.request.method in {"GET", "HEAD", "OPTIONS"}

# git fetches by POST.
_reads if input.request.git.service == "fetch"
