// Package agents is the agent loop, and the worker that drives it.
//
// A run is its log. Its state is a fold over its events (state.go), what comes
// next is a pure function of that state (decide.go), and every append is a
// compare-and-set. The worker does the I/O that those decisions ask for, so it
// holds nothing that a crash could lose.
package agents
