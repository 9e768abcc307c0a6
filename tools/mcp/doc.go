// Package mcp connects to Model Context Protocol servers, and keeps their tools in a registry as the servers
// start, change their tools, crash and come back.
//
// To give a host a server, describe it with a [Config]. The rest is what the host uses: begin with
// [Manager.Add], which starts the reconnect loop in server.go. connection.go makes the handshake, over the
// process in stdio.go or the client in http.go. list.go keeps the list of tools fresh, call.go makes a call,
// and tool.go translates names, schemas and results. exchange.go sees what the SDK hides about a request.
// oauth.go gets a remote server's access tokens, and login.go makes and refreshes a browser login.
//
// # Entries
//
// A url that ends in a slash is also tried without it, and a redirect to another host is refused. A timeout
// that is a bare number is seconds below 1000, and milliseconds from there. Values may hold ${env:VAR}, and
// those of env and headers may end with the word $VAR. A stdio server inherits no proxy variables, and runs
// on the agent's host.
//
// A server that a client adds or removes overrides the entry of its name in keel.yaml, until that entry is
// next edited. Every runtime takes that up, as it does a login or a logout, within 5 s. The same methods on a
// host change only that host, until it closes.
//
// # A server's states
//
// Servers connect in the background, so a broken one holds up no other. A server is starting during its first
// attempt, for which it has a minute, after 15 s for the newest handshake. It is then up, or down, when its
// tools are withdrawn and it is tried again at intervals that double from 0.1 s to 30 s. A call to a server
// that is down has it tried at once, waits 5 s, and then fails without effect.
//
// A server that has forgotten its session gets a new one, which on stdio restarts it. A call that got a 4xx
// status did not run, and is sent again. Any other may have run, and is not. A server that fails a call and
// then three requests for its tools is down. Its last error includes what it printed, without the secrets of
// its entry. The rest of what it prints is logged at the debug level.
//
// # Tools
//
// A character that providers refuse in a name becomes _. A name that would pass 64 characters, or match
// another, ends in a hash. Common slips in a schema are repaired, and a tool whose schema is still invalid is
// skipped with a warning. Numbers keep their digits.
//
// Text, links and embedded text reach the model, and so does structured content unless it repeats them. PNG,
// JPEG, GIF and WebP images are attachments. Other bytes become a line that says what they were. A call that
// is answered input_required with a requestState goes on from that state, for up to 20 rounds within its
// timeout. Past that, or with a result of an unknown type, it counts as interrupted.
//
// A run keeps the list of tools that it began with. The list is fetched again when the server announces a
// change, when its stream has to be reopened, and after a call that it refuses. It is also fetched after its
// ttlMs, within 0.5 s and an hour. With no ttlMs, that is every 5 minutes if the server announces changes,
// and otherwise at intervals that double from 0.5 s to 30 s.
//
// Keel is tested with @modelcontextprotocol/server-filesystem and server-everything 2026.8.31.
//
// # Elicitation
//
// In a run without ask_user, the server is told that there is nobody to ask. An answer is a JSON object that
// fits the request's schema, or just the value if that has one field. A request to open a URL is refused.
//
// With protocol 2026-07-28, nothing is held while the question waits. An older server keeps the call open, so
// one process holds it with its timeout paused. A kill then interrupts the call, and a stop withdraws the
// question. An older server on stdio or SSE does not say which call its question is for, so the question is
// refused if several runs are calling it.
//
// # OAuth
//
// A call that gets 401 is sent once more with a new token. If there is none, it fails without effect, and
// says how to log in. A login is for one host and path. Discovery refuses private addresses other than
// loopback, unless the entry names its issuer.
//
// One process refreshes a login at a time, and stores the new tokens before it uses them. A kill just before
// that write leaves the old refresh token, which the next process tries. If the issuer allows no such repeat,
// the user must log in again. Tokens are kept in KEEL_LOGINS, and removed from errors and results. A logout
// does not tell the issuer.
package mcp
