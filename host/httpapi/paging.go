package httpapi

import (
	"cmp"
	"encoding/base64"
	"encoding/json"
	"iter"
	"net/url"
	"strconv"
	"time"
)

const (
	defaultPage = 50
	largestPage = 1000
	// clockSkew is how far the times in a list may stray from its order, which is the store's.
	clockSkew = 10 * time.Second
)

// cursor is the last item of a page, in a list that has its newest first.
type cursor struct {
	ID   string    `json:"id"`
	Time time.Time `json:"time"`
}

func (c cursor) String() string {
	raw, _ := json.Marshal(c) // A string and a time always encode.
	return base64.RawURLEncoding.EncodeToString(raw)
}

type paging struct {
	limit int
	after cursor
}

func readPaging(query url.Values) (p paging, err error) {
	if p.limit, err = strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(defaultPage))); err != nil || p.limit < 1 || p.limit > largestPage {
		return p, invalid("limit takes a number from 1 to %d; for more, send each page's next as cursor", largestPage)
	}
	if given := query.Get("cursor"); given != "" {
		if raw, err := base64.RawURLEncoding.DecodeString(given); err != nil || json.Unmarshal(raw, &p.after) != nil || p.after.ID == "" {
			return p, invalid("the cursor is not one of this list's; send a page's next as it is")
		}
	}
	return p, nil
}

// pageOf returns the items that follow the cursor's, and the cursor for the rest, if any.
// The cursor's time decides only if its item has moved, or left the list.
func pageOf[T any](all iter.Seq2[T, error], p paging, placeOf func(T) cursor) (items []T, next string, err error) {
	passed := p.after.ID == ""
	for item, err := range all {
		if err != nil {
			return nil, "", err
		}
		at := placeOf(item)
		if at.ID == p.after.ID && at.Time.Equal(p.after.Time) {
			items, passed = nil, true
		} else if (passed || at.Time.Before(p.after.Time)) && len(items) <= p.limit {
			items = append(items, item)
		}
		if len(items) > p.limit && (passed || p.after.Time.Sub(at.Time) > clockSkew) {
			break
		}
	}
	if len(items) > p.limit {
		items, next = items[:p.limit], placeOf(items[p.limit-1]).String()
	}
	return orEmpty(items), next, nil
}
