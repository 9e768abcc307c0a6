package bus

// The keys of a runtime's metadata, in its answer to $SRV.PING.keel.
const (
	// AboutRoles is its roles, with commas between.
	AboutRoles = "roles"
	// AboutSync is "always" or a duration, if it embeds the server.
	AboutSync = "sync"
	// AboutMaxStore is the bytes that it lets the store hold, or 0.
	AboutMaxStore = "max_store"
)
