// Package chain tracks the runs that follow from one cause, so that triggers which feed
// each other cannot loop for ever.
//
// A cause is an outside event, a tick of a schedule, or a prompt. Each run that a trigger
// starts has a [Link] to it. The run's events and its reply carry the link as attributes,
// and its tools pass it on in a context, a header or the environment.
package chain

import (
	"context"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/keel-agents/keel/internal/naming"
)

const (
	// Header carries a link in a NATS message or an HTTP request.
	Header = "Keel-Chain"
	// Variable carries a link in a command's environment.
	Variable = "KEEL_CHAIN"
)

const (
	// DefaultRuns is how many runs past the first depth a chain may have.
	DefaultRuns = 64
	// MaxRuns is the most that a trigger may raise that to.
	MaxRuns = 10_000
)

// Link is a run's position in a chain. The zero value is in none.
type Link struct {
	// ID is the same for all that follows from one cause.
	ID string
	// Depth is how many triggers led to the run. At 0 it is in no chain.
	Depth int
}

var validID = regexp.MustCompile(`^[\w-]{0,64}$`)

// NewLink makes a link from untrusted values. It hashes an id that would not be safe in a
// header, and clamps the depth.
func NewLink(id string, depth int) Link {
	const deepest = 1 << 16 // Far past any limit, and far from an overflow.
	if !validID.MatchString(id) {
		id = naming.Digest(id)
	}
	return Link{ID: id, Depth: min(max(depth, 0), deepest)}
}

// Parse reads what [Link.String] wrote. Any other text gives the zero Link.
func Parse(s string) Link {
	number, id, _ := strings.Cut(s, "/")
	depth, err := strconv.Atoi(number)
	if err != nil {
		return Link{}
	}
	return NewLink(id, depth)
}

// String is the value for [Header] or [Variable].
func (l Link) String() string { return fmt.Sprintf("%d/%s", l.Depth, l.ID) }

type contextKey struct{}

// With returns a context whose events and prompts follow from the run at a link.
func With(ctx context.Context, l Link) context.Context {
	return context.WithValue(ctx, contextKey{}, l)
}

// From returns the link of a context, whose depth is 0 if it has none.
func From(ctx context.Context) Link {
	l, _ := ctx.Value(contextKey{}).(Link)
	return l
}

// Inject adds the link of a context, if it has one, to NATS or HTTP headers.
func Inject(ctx context.Context, header map[string][]string) {
	if l := From(ctx); l.Depth > 0 {
		header[Header] = []string{l.String()}
	}
}
