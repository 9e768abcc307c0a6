// Package iterate makes iterators that can fail out of plain functions.
package iterate

import (
	"errors"
	"iter"
)

// ErrStopped ends a read that has all it wants, or whose caller has left the loop. It is never yielded.
var ErrStopped = errors.New("the reader stopped")

// Over returns an iterator over what read emits, and then its error if it has one. read must
// return any error that emit gives it.
func Over[T any](read func(emit func(T) error) error) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		err := read(func(value T) error {
			if !yield(value, nil) {
				return ErrStopped
			}
			return nil
		})
		if err != nil && !errors.Is(err, ErrStopped) {
			yield(*new(T), err)
		}
	}
}
