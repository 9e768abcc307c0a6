//go:build race

package keeltest

// slowdown allows for the race detector, under which a test's work takes several times as long.
const slowdown = 3
