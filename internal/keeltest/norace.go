//go:build !race

package keeltest

const slowdown = 1
