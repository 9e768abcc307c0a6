package httpapi

import (
	"crypto/rand"
	"crypto/sha256"
	"net/http"
	"slices"
	"sync"
	"time"
)

const (
	// linkLifetime is how long a link to the console can be used.
	linkLifetime = 10 * time.Minute
	// maxLinks is how many can wait for use. A further one replaces the oldest.
	maxLinks = 100
)

// links is the one-time codes that a browser can trade for the token, so that the
// token is in no address, history or terminal. They end with the process.
type links struct {
	mu     sync.Mutex
	unused []link
}

type link struct {
	// hash is the code's, so that the time of a comparison tells nothing.
	hash    [sha256.Size]byte
	expires time.Time
}

func (l *links) issue(now time.Time) (code string, expires time.Time) {
	code, expires = rand.Text(), now.Add(linkLifetime)
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.unused) == maxLinks {
		l.unused = l.unused[1:]
	}
	l.unused = append(l.unused, link{hash: sha256.Sum256([]byte(code)), expires: expires})
	return code, expires
}

func (l *links) redeem(code string, now time.Time) bool {
	hash := sha256.Sum256([]byte(code))
	l.mu.Lock()
	defer l.mu.Unlock()
	i := slices.IndexFunc(l.unused, func(link link) bool { return link.hash == hash && now.Before(link.expires) })
	if i >= 0 {
		l.unused = slices.Delete(l.unused, i, i+1)
	}
	return i >= 0
}

// ConsoleLink is the answer to POST /v1/console/links.
type ConsoleLink struct {
	Code    string    `json:"code"`
	Expires time.Time `json:"expires"`
}

func (a *API) createLink(w http.ResponseWriter, _ *http.Request) error {
	code, expires := a.links.issue(time.Now())
	return writeJSON(w, http.StatusCreated, ConsoleLink{Code: code, Expires: expires.UTC()})
}

func (a *API) signIn(w http.ResponseWriter, r *http.Request) error {
	r.Body = http.MaxBytesReader(w, r.Body, 1<<10) // Anyone may send it.
	fields, err := readFields[struct {
		Code string `json:"code"`
	}](w, r, `{"code": "…"}`)
	if err != nil {
		return invalid(`the body must be like {"code": "…"}, and under 1 KiB`)
	}
	if !a.links.redeem(fields.Code, time.Now()) {
		return refuse(http.StatusUnauthorized, "this link has been used or has expired; kctl console prints a new one")
	}
	return writeJSON(w, http.StatusOK, map[string]string{"token": a.opts.Token})
}
