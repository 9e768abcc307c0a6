// Package compat has only tests, which hold Keel to docs/compatibility.md.
package compat
