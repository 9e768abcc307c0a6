// Package compat has only tests, which hold Keel to "Later releases" in docs/promises.md.
package compat
