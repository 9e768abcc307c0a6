// Package e2e tests the runtime and kctl binaries as users run them.
package e2e
